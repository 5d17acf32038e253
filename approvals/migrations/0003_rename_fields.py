from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('approvals', '0002_decision_voided_at'),
    ]

    operations = [
        migrations.RenameField(
            model_name='advanceapproval',
            old_name='binding',
            new_name='definition_digest',
        ),
    ]
