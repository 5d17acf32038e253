import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0001_initial'),
        ('catalog', '0006_rename_moved_tables'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name='Rule',
                    fields=[
                        ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                        ('active', models.BooleanField(default=True)),
                        ('source', models.CharField(blank=True, max_length=100)),
                        ('overridden', models.BooleanField(default=False)),
                        ('name', models.CharField(max_length=200)),
                        ('tool_codes', models.JSONField(default=list)),
                        ('when', models.TextField(blank=True)),
                        ('effect', models.CharField(choices=[('hold', 'Hold for approval'), ('deny', 'Deny')], max_length=4)),
                        ('window', models.DurationField(blank=True, null=True)),
                        ('window_sum', models.TextField(blank=True)),
                        ('window_limit', models.FloatField(blank=True, null=True)),
                        ('role', models.CharField(blank=True, max_length=64)),
                        ('quorum', models.PositiveSmallIntegerField(default=1)),
                        ('second_person', models.BooleanField(blank=True, null=True)),
                        ('expires_after', models.DurationField(blank=True, null=True)),
                        ('counted', models.CharField(blank=True, max_length=64)),
                        ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                    ],
                    options={
                        'constraints': [models.UniqueConstraint(fields=('org', 'name'), name='one_rule_per_name')],
                    },
                ),
            ],
        ),
    ]
