from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('runs', '0003_backfill_requesters'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='entry',
            name='entries_watched',
        ),
        migrations.RenameField(
            model_name='entry',
            old_name='watched',
            new_name='is_pending',
        ),
        migrations.RenameField(
            model_name='run',
            old_name='lapses',
            new_name='lease_expiry_count',
        ),
        migrations.AddIndex(
            model_name='entry',
            index=models.Index(condition=models.Q(('is_pending', True)), fields=['call_id'], name='entries_watched'),
        ),
    ]
