from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("schedules", "0002_rename_fields")]

    operations = [
        migrations.AddField("standingagent", "lease_expires_at", models.DateTimeField(null=True)),
    ]
