import core.fields
import datetime
import django.db.models.deletion
import django.utils.timezone
import schedules.models
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('accounts', '0003_auto_approvals'),
        ('schedules', '0003_lease_column'),
    ]

    operations = [
        migrations.CreateModel(
            name='ExternalRun',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('run_id', models.UUIDField(null=True)),
                ('at', models.DateTimeField()),
                ('has_start', models.BooleanField(default=False)),
                ('finished_at', models.DateTimeField(null=True)),
                ('exit_status', models.PositiveSmallIntegerField(null=True)),
                ('declared_tools', core.fields.JSONTextField(null=True)),
                ('called_tools', core.fields.JSONTextField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name='ExternalSchedule',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=64)),
                ('name', models.CharField(max_length=200)),
                ('description', models.TextField(blank=True)),
                ('declared_cron', models.CharField(max_length=200)),
                ('declared_timezone', models.CharField(max_length=100)),
                ('grace', models.DurationField(default=datetime.timedelta(seconds=600))),
                ('max_runtime', models.DurationField(null=True)),
                ('check_in_secret', core.fields.EncryptedField(default=schedules.models.generate_check_in_secret)),
                ('last_check_in_at', models.DateTimeField(null=True)),
                ('check_in_count', models.PositiveIntegerField(default=0)),
                ('baseline', models.JSONField(default=list)),
                ('baseline_since', models.DateTimeField(default=django.utils.timezone.now)),
                ('observed_offset', models.DurationField(null=True)),
                ('observed_timezone', models.CharField(blank=True, max_length=100)),
                ('review_at', models.DateTimeField(default=django.utils.timezone.now, null=True)),
                ('reviewed_revision', models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name='SchedulerEntry',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('source', models.CharField(max_length=500)),
                ('scheduler', models.CharField(choices=[('cron', 'cron'), ('kubernetes', 'Kubernetes'), ('github_actions', 'GitHub Actions')], max_length=20)),
                ('code', models.CharField(max_length=253)),
                ('cron', models.CharField(max_length=200)),
                ('timezone', models.CharField(max_length=100)),
                ('suspended', models.BooleanField(default=False)),
                ('location', models.TextField(blank=True)),
                ('expression', models.TextField(blank=True)),
                ('scanned_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('removed_at', models.DateTimeField(null=True)),
            ],
        ),
        migrations.RemoveConstraint(
            model_name='finding',
            name='one_open_finding',
        ),
        migrations.AlterField(
            model_name='finding',
            name='kind',
            field=models.CharField(choices=[('schedule_mismatch', 'Schedule mismatch'), ('unresolvable_tool', 'Unresolvable tool'), ('not_armed', 'Not armed'), ('no_tool_calls', 'Ran without calling'), ('failing_runs', 'Runs keep failing'), ('lapsed_sign_in', 'Lapsed sign-in'), ('lost_channel', 'Lost channel'), ('missed_slots', 'Missed slots'), ('late_run', 'Late run'), ('broken_schedule', 'Broken schedule'), ('failed_run', 'Failed run'), ('overran', 'Overran'), ('suspended_entry', 'Suspended in its scheduler'), ('removed_entry', 'Removed from its scheduler'), ('missing_workers', 'No worker'), ('silent_scheduler', 'Silent scheduler'), ('file_mismatch', 'Differs from its file')], max_length=30),
        ),
        migrations.AddField(
            model_name='externalschedule',
            name='org',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization'),
        ),
        migrations.AddField(
            model_name='externalrun',
            name='external_schedule',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='runs', to='schedules.externalschedule'),
        ),
        migrations.AddField(
            model_name='finding',
            name='external_schedule',
            field=models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='findings', to='schedules.externalschedule'),
        ),
        migrations.AddConstraint(
            model_name='finding',
            constraint=models.UniqueConstraint(condition=models.Q(('closed_at', None), ('external_schedule', None)), fields=('org', 'kind', 'subject'), name='one_open_finding'),
        ),
        migrations.AddConstraint(
            model_name='finding',
            constraint=models.UniqueConstraint(condition=models.Q(('closed_at', None)), fields=('external_schedule', 'kind'), name='one_open_external_finding'),
        ),
        migrations.AddField(
            model_name='schedulerentry',
            name='org',
            field=models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization'),
        ),
        migrations.AddConstraint(
            model_name='externalschedule',
            constraint=models.UniqueConstraint(fields=('org', 'code'), name='one_external_schedule_per_code'),
        ),
        migrations.AddIndex(
            model_name='externalrun',
            index=models.Index(fields=['external_schedule', 'at'], name='external_runs_by_time'),
        ),
        migrations.AddConstraint(
            model_name='externalrun',
            constraint=models.UniqueConstraint(fields=('external_schedule', 'run_id'), name='one_external_run_per_id'),
        ),
        migrations.AddIndex(
            model_name='schedulerentry',
            index=models.Index(fields=['org', 'code'], name='entries_by_code'),
        ),
        migrations.AddIndex(
            model_name='schedulerentry',
            index=models.Index(fields=['org', 'source'], name='entries_by_source'),
        ),
    ]
