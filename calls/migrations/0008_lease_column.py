from django.db import migrations, models


def move_leases(apps, schema_editor):
    """Release 0.1.0 stored the lease of a row in flight in `due_at`."""
    leased = apps.get_model("calls", "Call").objects.filter(state="running")
    leased.update(lease_expires_at=models.F("due_at"), due_at=None)


class Migration(migrations.Migration):
    dependencies = [("calls", "0007_rename_fields")]

    operations = [
        migrations.AddField("call", "lease_expires_at", models.DateTimeField(null=True)),
        migrations.AddIndex(
            "call",
            models.Index(
                fields=["lease_expires_at"], condition=models.Q(lease_expires_at__isnull=False), name="calls_leased"
            ),
        ),
        migrations.RunPython(move_leases),
    ]
