import datetime
import django.db.models.deletion
import django.utils.timezone
import accounts.models
import core.fields
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
    ]

    operations = [
        migrations.CreateModel(
            name='User',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('password', models.CharField(max_length=128, verbose_name='password')),
                ('last_login', models.DateTimeField(blank=True, null=True, verbose_name='last login')),
                ('email', models.EmailField(max_length=254, unique=True)),
                ('is_superuser', models.BooleanField(default=False, verbose_name="the host's operator")),
                ('unproven', models.BooleanField(default=False)),
                ('provider_signed_in_at', models.DateTimeField(null=True)),
            ],
            options={
                'abstract': False,
            },
        ),
        migrations.CreateModel(
            name='Organization',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('slug', models.SlugField(unique=True)),
                ('name', models.CharField(max_length=200)),
                ('revision', models.BigIntegerField(default=accounts.models.generate_revision)),
                ('features', models.JSONField(blank=True, default=list)),
                ('clients_without_prompt', models.CharField(choices=[('queue', 'List them; they wait in the queue'), ('withhold', 'Withhold them')], default='queue', max_length=10)),
                ('second_person', models.BooleanField(default=False)),
                ('members_confirm_own', models.BooleanField(default=False)),
                ('expires_after', models.DurationField(default=datetime.timedelta(days=3))),
                ('writes_stopped', models.BooleanField(default=False)),
                ('require_second_factor', models.BooleanField(default=False)),
                ('retention_days', models.PositiveIntegerField(blank=True, null=True)),
            ],
        ),
        migrations.CreateModel(
            name='Member',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('name', models.CharField(max_length=254)),
                ('accepted', models.BooleanField(default=False)),
                ('removed', models.BooleanField(default=False)),
                ('from_groups', models.BooleanField(default=False)),
                ('user', models.ForeignKey(blank=True, null=True, on_delete=django.db.models.deletion.PROTECT, related_name='members', to=settings.AUTH_USER_MODEL)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('org', 'name'), name='one_member_per_name')],
            },
        ),
        migrations.CreateModel(
            name='Invitation',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('email', models.EmailField(max_length=254)),
                ('roles', models.JSONField(default=list)),
                ('digest', models.CharField(max_length=64, unique=True)),
                ('proves_address', models.BooleanField()),
                ('expires_at', models.DateTimeField()),
                ('invited_by', models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.member')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('org', 'email'), name='one_invitation_per_address')],
            },
        ),
        migrations.CreateModel(
            name='AuditEvent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('at', models.DateTimeField(default=django.utils.timezone.now)),
                ('action', models.CharField(max_length=64)),
                ('actor', models.CharField(blank=True, max_length=254)),
                ('route', models.CharField(blank=True, max_length=20)),
                ('subject_type', models.CharField(max_length=40)),
                ('subject_id', models.CharField(max_length=40)),
                ('subject', models.CharField(max_length=400)),
                ('data', core.fields.JSONTextField(default=dict)),
                ('announced', models.BooleanField(default=False)),
                ('org', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'indexes': [models.Index(fields=['org', 'id'], name='events_of_org'), models.Index(fields=['org', 'at', 'id'], name='events_by_time'), models.Index(fields=['org', 'action', 'at', 'id'], name='events_by_action'), models.Index(fields=['org', 'actor', 'at', 'id'], name='events_by_actor'), models.Index(fields=['subject_id', 'id'], name='events_of_subject'), models.Index(condition=models.Q(('announced', False)), fields=['id'], name='events_to_announce')],
            },
        ),
        migrations.CreateModel(
            name='Role',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('name', models.CharField(max_length=64)),
                ('server', models.CharField(blank=True, max_length=64)),
                ('from_groups', models.BooleanField(default=False)),
                ('member', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='roles', to='accounts.member')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('member', 'name', 'server'), name='one_role_per_scope')],
            },
        ),
        migrations.CreateModel(
            name='Token',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('label', models.CharField(max_length=100)),
                ('scope', models.CharField(choices=[('mcp', 'MCP'), ('api', 'REST API')], max_length=3)),
                ('digest', models.CharField(max_length=64, unique=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('last_used_at', models.DateTimeField(null=True)),
                ('expires_at', models.DateTimeField(null=True)),
                ('revoked_at', models.DateTimeField(null=True)),
                ('oauth', models.BooleanField(default=False)),
                ('issuer', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='accounts.member')),
                ('member', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='tokens', to='accounts.member')),
            ],
        ),
    ]
