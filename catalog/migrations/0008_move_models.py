from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('calls', '0006_move_models'),
        ('catalog', '0007_move_models'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.DeleteModel(
                    name='Rule',
                ),
            ],
        ),
    ]
