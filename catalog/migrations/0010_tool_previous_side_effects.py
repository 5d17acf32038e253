from django.db import migrations

import core.fields


class Migration(migrations.Migration):
    dependencies = [("catalog", "0009_server_legacy_setting_digests")]
    operations = [
        migrations.AddField("tool", "previous_side_effects", core.fields.JSONTextField(blank=True, default=list)),
    ]
