from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='auditevent',
            name='events_to_announce',
        ),
        migrations.RenameField(
            model_name='auditevent',
            old_name='announced',
            new_name='is_notified',
        ),
        migrations.AddIndex(
            model_name='auditevent',
            index=models.Index(condition=models.Q(('is_notified', False)), fields=['id'], name='events_to_announce'),
        ),
    ]
