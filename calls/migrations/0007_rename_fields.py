from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0002_rename_fields'),
        ('calls', '0006_move_models'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='call',
            name='calls_alike',
        ),
        migrations.RenameField(
            model_name='call',
            old_name='identity',
            new_name='deduplication_key',
        ),
        migrations.RenameField(
            model_name='call',
            old_name='binding',
            new_name='definition_digest',
        ),
        migrations.RenameField(
            model_name='call',
            old_name='sealed_arguments',
            new_name='encrypted_arguments',
        ),
        migrations.RenameField(
            model_name='call',
            old_name='unanswered',
            new_name='has_unanswered_attempt',
        ),
        migrations.AddIndex(
            model_name='call',
            index=models.Index(condition=models.Q(('deduplication_key__isnull', False)), fields=['deduplication_key', 'id'], name='calls_alike'),
        ),
    ]
