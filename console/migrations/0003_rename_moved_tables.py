from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0001_initial'),
        ('approvals', '0002_decision_voided_at'),
        ('calls', '0005_requesters'),
        ('catalog', '0005_unset_second_person'),
        ('console', '0002_form_submissions'),
        ('gateway', '0002_connection_agents'),
        ('runs', '0003_backfill_requesters'),
        ('schedules', '0001_initial'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            database_operations=[
                migrations.AlterModelTable(
                    name='channel',
                    table='notifications_channel',
                ),
                migrations.AlterModelTable(
                    name='delivery',
                    table='notifications_delivery',
                ),
            ],
        ),
    ]
