import core.fields
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0001_initial'),
        ('catalog', '0006_rename_moved_tables'),
        ('catalog', '0008_move_models'),
    ]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name='Draft',
                    fields=[
                        ('id', models.UUIDField(default=core.fields.generate_uuid7, primary_key=True, serialize=False)),
                        ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                        ('given', core.fields.EncryptedField()),
                        ('shown', core.fields.JSONTextField()),
                        ('member', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.member')),
                    ],
                ),
                migrations.CreateModel(
                    name='PublishedFile',
                    fields=[
                        ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                        ('key', models.CharField(max_length=10)),
                        ('data', core.fields.JSONTextField()),
                        ('server', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='catalog.server')),
                    ],
                ),
                migrations.CreateModel(
                    name='Declaration',
                    fields=[
                        ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                        ('source', models.CharField(max_length=100)),
                        ('model_label', models.CharField(max_length=100)),
                        ('row_id', models.BigIntegerField()),
                        ('stored', core.fields.EncryptedField(default=dict)),
                        ('disputed', models.BooleanField(default=False)),
                        ('org', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                    ],
                    options={
                        'indexes': [models.Index(condition=models.Q(('disputed', True)), fields=['org', 'id'], name='declarations_disputed')],
                        'constraints': [models.UniqueConstraint(fields=('org', 'source', 'model_label', 'row_id'), name='one_declaration_per_row')],
                    },
                ),
            ],
        ),
    ]
