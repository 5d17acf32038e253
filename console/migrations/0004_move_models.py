from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('console', '0003_rename_moved_tables'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField(
                    model_name='delivery',
                    name='channel',
                ),
                migrations.RemoveField(
                    model_name='delivery',
                    name='member',
                ),
                migrations.RemoveField(
                    model_name='delivery',
                    name='org',
                ),
                migrations.DeleteModel(
                    name='Channel',
                ),
                migrations.DeleteModel(
                    name='Delivery',
                ),
            ],
        ),
    ]
