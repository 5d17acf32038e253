from django.db import migrations, models

import core.fields


class Migration(migrations.Migration):
    dependencies = [
        ("calls", "0009_auto_approvals"),
    ]

    operations = [
        migrations.AddField(
            model_name="call",
            name="approval_notes",
            field=core.fields.JSONTextField(null=True),
        ),
        migrations.AddField(
            model_name="call",
            name="edit_count",
            field=models.PositiveSmallIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="call",
            name="edit_data",
            field=core.fields.JSONTextField(null=True),
        ),
    ]
