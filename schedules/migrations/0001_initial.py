import django.db.models.deletion
import django.utils.timezone
import core.fields
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
        ('catalog', '0001_initial'),
        ('runs', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Heartbeat',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name='Review',
            fields=[
                ('org', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='review', serialize=False, to='accounts.organization')),
                ('revision', models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name='StandingAgent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=64)),
                ('name', models.CharField(max_length=200)),
                ('description', models.TextField(blank=True)),
                ('required_tools', models.JSONField()),
                ('steps', core.fields.JSONTextField(default=list)),
                ('prompt', models.TextField(blank=True)),
                ('on_hold', models.CharField(default='wait', max_length=10)),
                ('history', models.PositiveSmallIntegerField(default=0)),
                ('channel', models.CharField(blank=True, max_length=100)),
                ('declared_cron', models.CharField(max_length=200)),
                ('declared_timezone', models.CharField(max_length=100)),
                ('declared_by', models.CharField(blank=True, max_length=254)),
                ('declared_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('armed', models.BooleanField(default=False)),
                ('unarmed_reason', models.TextField(blank=True)),
                ('retry_at', models.DateTimeField(default=django.utils.timezone.now, null=True)),
                ('tried_revision', models.BigIntegerField(null=True)),
                ('failed_dry_runs', models.PositiveIntegerField(default=0)),
                ('agent', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='standing_agents', to='catalog.agent')),
                ('created_by', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('member', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='standing_agents', to='accounts.member')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('active', True), ('armed', False)), fields=['retry_at'], name='to_arm')],
                'constraints': [models.UniqueConstraint(fields=('org', 'code'), name='one_standing_agent_per_code')],
            },
        ),
        migrations.CreateModel(
            name='Slot',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField()),
                ('last_at', models.DateTimeField()),
                ('count', models.PositiveIntegerField(default=1)),
                ('outcome', models.CharField(choices=[('fired', 'Fired'), ('missed', 'Missed'), ('skipped', 'Skipped')], max_length=8)),
                ('run', models.OneToOneField(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='runs.run')),
                ('standing_agent', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='slots', to='schedules.standingagent')),
            ],
            options={
                'indexes': [models.Index(fields=['standing_agent', 'last_at'], name='slots_by_end')],
                'constraints': [models.UniqueConstraint(fields=('standing_agent', 'at'), name='one_row_per_slot')],
            },
        ),
        migrations.CreateModel(
            name='Schedule',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('cron', models.CharField(max_length=200)),
                ('timezone', models.CharField(max_length=100)),
                ('next_fire_at', models.DateTimeField(db_index=True, null=True)),
                ('paused', models.BooleanField(default=False)),
                ('overridden', models.BooleanField(default=False)),
                ('changed_by', models.CharField(blank=True, max_length=254)),
                ('changed_at', models.DateTimeField(null=True)),
                ('lapse', models.TextField(blank=True)),
                ('review_at', models.DateTimeField(null=True)),
                ('last_run', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='runs.run')),
                ('standing_agent', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='schedule', to='schedules.standingagent')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('review_at__isnull', False)), fields=['review_at'], name='to_review')],
            },
        ),
        migrations.CreateModel(
            name='Finding',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.CharField(choices=[('schedule_mismatch', 'Schedule mismatch'), ('unresolvable_tool', 'Unresolvable tool'), ('not_armed', 'Not armed'), ('no_tool_calls', 'Ran without calling'), ('failing_runs', 'Runs keep failing'), ('lapsed_sign_in', 'Lapsed sign-in'), ('lost_channel', 'Lost channel'), ('missed_slots', 'Missed slots'), ('late_run', 'Late run'), ('broken_schedule', 'Broken schedule'), ('silent_scheduler', 'Silent scheduler'), ('file_mismatch', 'Differs from its file')], max_length=30)),
                ('subject', models.CharField(max_length=400)),
                ('detail', models.TextField()),
                ('link', models.CharField(blank=True, max_length=400)),
                ('snoozed_until', models.DateTimeField(null=True)),
                ('remind_at', models.DateTimeField(null=True)),
                ('opened_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('closed_at', models.DateTimeField(null=True)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                ('owner', models.ForeignKey(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='+', to='accounts.member')),
                ('standing_agent', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='findings', to='schedules.standingagent')),
            ],
            options={
                'indexes': [models.Index(condition=models.Q(('closed_at', None)), fields=['remind_at'], name='to_remind')],
                'constraints': [models.UniqueConstraint(condition=models.Q(('closed_at', None)), fields=('org', 'kind', 'subject'), name='one_open_finding')],
            },
        ),
    ]
