from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('catalog', '0006_rename_moved_tables'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField(
                    model_name='draft',
                    name='member',
                ),
                migrations.RemoveField(
                    model_name='publishedfile',
                    name='server',
                ),
                migrations.RemoveField(
                    model_name='rule',
                    name='org',
                ),
                migrations.DeleteModel(
                    name='Declaration',
                ),
                migrations.DeleteModel(
                    name='Draft',
                ),
                migrations.DeleteModel(
                    name='PublishedFile',
                ),
            ],
        ),
    ]
