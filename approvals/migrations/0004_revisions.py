from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("approvals", "0003_rename_fields"),
    ]

    operations = [
        migrations.AddField(
            model_name="decision",
            name="revision",
            field=models.PositiveSmallIntegerField(default=1),
        ),
    ]
