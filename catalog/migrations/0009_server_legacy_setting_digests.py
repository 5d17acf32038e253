import hashlib
import json

from django.db import migrations

import core.fields


def record_setting_digests(apps, schema_editor):
    """Record the headers and variables under which the existing calls and advance approvals were created."""
    for server in apps.get_model("catalog", "Server").objects.all():
        values = {name.lower(): value for name, value in server.headers.items()} | server.env
        server.legacy_setting_digests = {
            name: hashlib.sha256(json.dumps(value).encode()).hexdigest() for name, value in values.items()
        }
        server.save(update_fields=["legacy_setting_digests"])


class Migration(migrations.Migration):
    dependencies = [("catalog", "0008_move_models")]

    operations = [
        migrations.AddField(
            model_name="server",
            name="legacy_setting_digests",
            field=core.fields.EncryptedField(blank=True, default=dict),
        ),
        migrations.RunPython(record_setting_digests, migrations.RunPython.noop),
    ]
