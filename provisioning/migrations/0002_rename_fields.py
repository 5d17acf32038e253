from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0002_rename_fields'),
        ('provisioning', '0001_move_models'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='declaration',
            name='declarations_disputed',
        ),
        migrations.RenameField(
            model_name='declaration',
            old_name='disputed',
            new_name='is_drifted',
        ),
        migrations.RenameField(
            model_name='declaration',
            old_name='stored',
            new_name='stored_values',
        ),
        migrations.RenameField(
            model_name='draft',
            old_name='shown',
            new_name='report',
        ),
        migrations.RenameField(
            model_name='draft',
            old_name='given',
            new_name='upload',
        ),
        migrations.AddIndex(
            model_name='declaration',
            index=models.Index(condition=models.Q(('is_drifted', True)), fields=['org', 'id'], name='declarations_disputed'),
        ),
    ]
