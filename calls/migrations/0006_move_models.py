import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('calls', '0005_requesters'),
        ('policies', '0001_move_models'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name='tally',
                    name='rule',
                    field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='policies.rule'),
                ),
                migrations.AlterField(
                    model_name='windowbucket',
                    name='rule',
                    field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='policies.rule'),
                ),
                migrations.AlterField(
                    model_name='windowstate',
                    name='rule',
                    field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='policies.rule'),
                ),
            ],
        ),
    ]
