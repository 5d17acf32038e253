import django.db.models.deletion
import django.utils.timezone
import core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
        ('catalog', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Call',
            fields=[
                ('id', models.UUIDField(default=core.fields.generate_uuid7, primary_key=True, serialize=False)),
                ('tool', models.CharField(max_length=200)),
                ('server', models.CharField(blank=True, max_length=64)),
                ('agent', models.CharField(blank=True, max_length=200)),
                ('side_effects', models.CharField(blank=True, max_length=12)),
                ('route', models.CharField(max_length=10)),
                ('connection', models.CharField(max_length=60)),
                ('client', models.CharField(blank=True, max_length=200)),
                ('run_id', models.UUIDField(null=True)),
                ('verdict', models.CharField(max_length=6)),
                ('state', models.CharField(choices=[('held', 'Waiting'), ('approved', 'Approved'), ('running', 'Running'), ('succeeded', 'Succeeded'), ('failed', 'Failed'), ('unknown', 'Unknown'), ('rejected', 'Rejected'), ('expired', 'Expired'), ('cancelled', 'Cancelled'), ('refused', 'Refused')], max_length=10)),
                ('gate', models.CharField(blank=True, max_length=20)),
                ('reason', models.TextField(blank=True)),
                ('arguments_text', models.TextField()),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('finished_at', models.DateTimeField(null=True)),
                ('sealed_arguments', core.fields.EncryptedField(null=True)),
                ('step', models.CharField(max_length=200, null=True)),
                ('identity', models.CharField(max_length=64, null=True)),
                ('binding', models.CharField(max_length=64, null=True)),
                ('hold_data', core.fields.JSONTextField(null=True)),
                ('deciding_roles', models.TextField(null=True)),
                ('expires_at', models.DateTimeField(null=True)),
                ('remind_at', models.DateTimeField(null=True)),
                ('last_ran_at', models.DateTimeField(null=True)),
                ('sequence', models.UUIDField(null=True)),
                ('due_at', models.DateTimeField(null=True)),
                ('retry', core.fields.JSONTextField(null=True)),
                ('idempotency_key', models.CharField(max_length=64, null=True)),
                ('attempt', models.PositiveIntegerField(null=True)),
                ('first_attempt_at', models.DateTimeField(null=True)),
                ('unanswered', models.BooleanField(null=True)),
                ('result', core.fields.EncryptedField(null=True)),
                ('collected_at', models.DateTimeField(null=True)),
                ('member', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('on_behalf_of', models.ForeignKey(db_index=False, null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('org', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'indexes': [models.Index(fields=['org', 'id'], name='calls_of_org'), models.Index(fields=['org', 'state', 'id'], name='calls_by_state'), models.Index(fields=['org', 'tool', 'id'], name='calls_of_tool'), models.Index(fields=['org', 'agent', 'id'], name='calls_of_agent'), models.Index(condition=models.Q(('side_effects__in', ['write', 'destructive'])), fields=['org', 'id'], name='calls_that_write'), models.Index(condition=models.Q(('on_behalf_of__isnull', False)), fields=['on_behalf_of', 'id'], name='calls_on_behalf'), models.Index(condition=models.Q(('deciding_roles__isnull', False)), fields=['org', 'deciding_roles', 'id'], name='calls_by_deciders'), models.Index(condition=models.Q(('deciding_roles__isnull', False)), fields=['org', 'tool', 'deciding_roles', 'id'], name='calls_of_tool_by_deciders'), models.Index(fields=['member', 'id'], name='calls_of_member'), models.Index(condition=models.Q(('run_id__isnull', False)), fields=['run_id'], name='calls_of_run'), models.Index(condition=models.Q(('identity__isnull', False)), fields=['identity', 'id'], name='calls_alike'), models.Index(condition=models.Q(('due_at__isnull', False)), fields=['due_at'], name='calls_due'), models.Index(condition=models.Q(('expires_at__isnull', False)), fields=['expires_at'], name='calls_expiring'), models.Index(condition=models.Q(('remind_at__isnull', False)), fields=['remind_at'], name='calls_to_remind_of'), models.Index(condition=models.Q(('sequence__isnull', False)), fields=['sequence', 'id'], name='calls_in_turn'), models.Index(condition=models.Q(('due_at__isnull', False)), fields=['org', 'server', 'due_at'], name='calls_due_at_server')],
                'constraints': [models.UniqueConstraint(condition=models.Q(('step__isnull', False)), fields=('run_id', 'step'), name='one_call_per_step')],
            },
        ),
        migrations.CreateModel(
            name='Attempt',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('number', models.PositiveIntegerField()),
                ('started_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('delivery', models.CharField(blank=True, max_length=12)),
                ('detail', models.TextField(blank=True)),
                ('call', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='attempts', to='calls.call')),
            ],
            options={
                'ordering': ['number'],
                'constraints': [models.UniqueConstraint(fields=('call', 'number'), name='one_attempt_per_number')],
            },
        ),
        migrations.CreateModel(
            name='Tally',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('amount', models.FloatField()),
                ('at', models.DateTimeField()),
                ('call', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='calls.call')),
                ('member', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.member')),
                ('rule', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='catalog.rule')),
            ],
            options={
                'indexes': [models.Index(fields=['rule', 'member', 'at'], name='tallies_in_window')],
            },
        ),
    ]
