import django.db.models.deletion
import django.utils.timezone
import core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Thread',
            fields=[
                ('id', models.UUIDField(default=core.fields.generate_uuid7, primary_key=True, serialize=False)),
                ('agent', models.CharField(max_length=200)),
                ('title', core.fields.EncryptedField(default=str)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('member', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'indexes': [models.Index(fields=['member', 'id'], name='threads_of_member')],
            },
        ),
        migrations.CreateModel(
            name='Run',
            fields=[
                ('id', models.UUIDField(default=core.fields.generate_uuid7, primary_key=True, serialize=False)),
                ('agent', models.CharField(max_length=200)),
                ('origin', models.CharField(choices=[('standing', 'Standing agent'), ('chat', 'Chat'), ('api', 'REST API')], default='standing', max_length=10)),
                ('standing_agent', models.CharField(blank=True, max_length=64)),
                ('dry', models.BooleanField(default=False)),
                ('declared_tools', models.JSONField(default=list)),
                ('steps', core.fields.EncryptedField(default=list)),
                ('prompt', core.fields.EncryptedField(default=str)),
                ('history', models.PositiveSmallIntegerField(default=0)),
                ('on_hold', models.CharField(default='wait', max_length=10)),
                ('channel', models.CharField(blank=True, max_length=100)),
                ('status', models.CharField(choices=[('queued', 'Queued'), ('running', 'Running'), ('waiting', 'Waiting'), ('ok', 'OK'), ('no_tool_calls', 'No tool calls'), ('failed', 'Failed'), ('refused', 'Refused'), ('over_budget', 'Over budget')], default='queued', max_length=16)),
                ('reason', models.TextField(blank=True)),
                ('unreachable', models.BooleanField(default=False)),
                ('output', core.fields.EncryptedField(default=str)),
                ('called_tools', models.JSONField(default=list)),
                ('binding', models.CharField(blank=True, max_length=64)),
                ('model', models.CharField(blank=True, max_length=200)),
                ('requests', models.PositiveIntegerField(default=0)),
                ('input_tokens', models.PositiveBigIntegerField(default=0)),
                ('output_tokens', models.PositiveBigIntegerField(default=0)),
                ('cost_usd', models.DecimalField(decimal_places=8, max_digits=16, null=True)),
                ('claim', models.PositiveIntegerField(default=0)),
                ('lapses', models.PositiveSmallIntegerField(default=0)),
                ('due_at', models.DateTimeField(default=django.utils.timezone.now, null=True)),
                ('scheduled_for', models.DateTimeField(null=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('started_at', models.DateTimeField(null=True)),
                ('finished_at', models.DateTimeField(null=True)),
                ('member', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('on_behalf_of', models.ForeignKey(db_index=False, null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('org', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                ('thread', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='runs', to='runs.thread')),
            ],
            options={
                'indexes': [models.Index(fields=['org', 'id'], name='runs_of_org'), models.Index(fields=['org', 'standing_agent', 'id'], name='runs_of_standing_agent'), models.Index(fields=['org', 'agent', 'id'], name='runs_of_agent'), models.Index(fields=['org', 'status', 'id'], name='runs_by_status'), models.Index(fields=['org', 'origin', 'id'], name='runs_by_origin'), models.Index(fields=['org', 'finished_at'], name='runs_by_end'), models.Index(fields=['member', 'id'], name='runs_of_member'), models.Index(condition=models.Q(('dry', True)), fields=['org', 'id'], name='dry_runs'), models.Index(condition=models.Q(('due_at__isnull', False)), fields=['due_at'], name='runs_due')],
            },
        ),
        migrations.CreateModel(
            name='Binding',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=64)),
                ('provider', models.CharField(choices=[('anthropic', 'Anthropic'), ('openai', 'OpenAI'), ('openai_compatible', 'OpenAI-compatible')], max_length=20)),
                ('address', models.CharField(blank=True, max_length=2000)),
                ('host_approved', models.BooleanField(default=False)),
                ('key', core.fields.EncryptedField(blank=True, default=str)),
                ('model', models.CharField(max_length=200)),
                ('max_output_tokens', models.PositiveIntegerField(default=8192)),
                ('prices', core.fields.JSONTextField(blank=True, default=dict)),
                ('is_default', models.BooleanField(default=False)),
                ('tested_at', models.DateTimeField(null=True)),
                ('test_passed', models.BooleanField(null=True)),
                ('test_detail', models.TextField(blank=True)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('org', 'code'), name='one_binding_per_code'), models.UniqueConstraint(condition=models.Q(('is_default', True)), fields=('org',), name='one_default_binding')],
            },
        ),
        migrations.CreateModel(
            name='Entry',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.PositiveIntegerField()),
                ('kind', models.CharField(choices=[('prompt', 'Prompt'), ('model', 'Model'), ('call', 'Call')], max_length=6)),
                ('tool', models.CharField(blank=True, max_length=200)),
                ('state', models.CharField(blank=True, max_length=10)),
                ('call_id', models.UUIDField(null=True)),
                ('watched', models.BooleanField(default=False)),
                ('body', core.fields.EncryptedField(default=dict)),
                ('run', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='entries', to='runs.run')),
            ],
            options={
                'ordering': ['number'],
                'indexes': [models.Index(condition=models.Q(('watched', True)), fields=['call_id'], name='entries_watched')],
                'constraints': [models.UniqueConstraint(fields=('run', 'number'), name='one_entry_per_number')],
            },
        ),
    ]
