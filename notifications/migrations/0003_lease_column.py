from django.db import migrations, models


def move_leases(apps, schema_editor):
    """Release 0.1.0 stored the lease of a row in flight in `due_at`."""
    leased = apps.get_model("notifications", "Delivery").objects.filter(batch__isnull=False)
    leased.update(lease_expires_at=models.F("due_at"), due_at=models.F("created_at"))


class Migration(migrations.Migration):
    dependencies = [("notifications", "0002_rename_fields")]

    operations = [
        migrations.AlterField("channel", "kind", models.CharField(max_length=10)),
        migrations.AddField("delivery", "lease_expires_at", models.DateTimeField(null=True)),
        migrations.RunPython(move_leases),
    ]
