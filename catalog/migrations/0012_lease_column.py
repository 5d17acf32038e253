from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("catalog", "0011_tool_metadata")]

    operations = [
        migrations.AddField("server", "lease_expires_at", models.DateTimeField(null=True)),
        migrations.RenameField("credential", "refreshing_until", "lease_expires_at"),
        migrations.AlterField("credential", "lease_expires_at", models.DateTimeField(null=True)),
        migrations.RenameField("upstreamsession", "due_at", "lease_expires_at"),
        migrations.RenameField("forwardedcall", "due_at", "lease_expires_at"),
    ]
