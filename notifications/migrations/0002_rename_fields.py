from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('notifications', '0001_move_models'),
    ]

    operations = [
        migrations.RenameField(
            model_name='delivery',
            old_name='while_held',
            new_name='held_call_id',
        ),
    ]
