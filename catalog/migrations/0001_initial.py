import accounts.fields
import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Agent',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=200)),
                ('name', models.CharField(max_length=200)),
                ('description', models.TextField(blank=True)),
                ('kind', models.CharField(blank=True, max_length=100)),
                ('product', models.CharField(blank=True, max_length=100)),
                ('commit_mode', models.CharField(choices=[('hitl', 'Writes wait for approval'), ('auto', 'Writes run without approval')], default='hitl', max_length=4)),
                ('tool_codes', models.JSONField(default=list)),
                ('visibility', models.CharField(choices=[('platform', 'Any member'), ('private', 'Admins only')], default='platform', max_length=10)),
                ('gated_by_feature', models.CharField(blank=True, max_length=200)),
                ('expose_to_mcp', models.BooleanField(default=False)),
                ('expose_to_workflow', models.BooleanField(default=False)),
                ('provider_binding', models.CharField(blank=True, max_length=64)),
                ('model', models.CharField(blank=True, max_length=200)),
                ('temperature', models.FloatField(blank=True, null=True)),
                ('system_prompt', models.TextField(blank=True)),
                ('max_tokens_per_run', models.PositiveIntegerField(blank=True, null=True)),
                ('max_cost_usd_per_run', models.DecimalField(blank=True, decimal_places=6, max_digits=12, null=True)),
                ('writes_stopped', models.BooleanField(default=False)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
        ),
        migrations.CreateModel(
            name='OrgGrant',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('allowed_tool_codes', models.JSONField(default=list)),
                ('agent', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, related_name='grant', to='catalog.agent')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'abstract': False,
            },
        ),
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
                ('second_person', models.BooleanField(default=False)),
                ('expires_after', models.DurationField(blank=True, null=True)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
        ),
        migrations.CreateModel(
            name='Server',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=64)),
                ('kind', models.CharField(choices=[('http', 'HTTP app'), ('remote', 'Remote MCP server'), ('local', 'Local MCP command')], max_length=10)),
                ('address', models.CharField(blank=True, max_length=2000)),
                ('command', models.JSONField(blank=True, default=list)),
                ('cwd', models.CharField(blank=True, max_length=1000)),
                ('headers', accounts.fields.EncryptedField(blank=True, default=dict)),
                ('env', accounts.fields.EncryptedField(blank=True, default=dict)),
                ('timeout_seconds', models.FloatField(default=30)),
                ('host_approved', models.BooleanField(default=False)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
        ),
        migrations.CreateModel(
            name='Permission',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=200)),
                ('roles', models.JSONField(default=list)),
                ('added_roles', models.JSONField(blank=True, default=list)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                ('server', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='permissions', to='catalog.server')),
            ],
        ),
        migrations.CreateModel(
            name='Tool',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('code', models.CharField(max_length=200)),
                ('mcp_name', models.CharField(max_length=48)),
                ('upstream_name', models.TextField(blank=True)),
                ('title', models.TextField(blank=True)),
                ('description', models.TextField(blank=True)),
                ('input_schema', accounts.fields.JSONTextField(default=dict)),
                ('output_schema', accounts.fields.JSONTextField(blank=True, null=True)),
                ('annotations', accounts.fields.JSONTextField(blank=True, default=dict)),
                ('endpoint', accounts.fields.JSONTextField(blank=True, null=True)),
                ('auth', models.CharField(blank=True, max_length=20)),
                ('requires_permissions', accounts.fields.JSONTextField(blank=True, default=list)),
                ('requires_thread', models.BooleanField(default=False)),
                ('cache_seconds', models.PositiveIntegerField(default=0)),
                ('review_context', accounts.fields.JSONTextField(blank=True, null=True)),
                ('cost_hint', models.CharField(blank=True, max_length=40)),
                ('declared_side_effects', models.CharField(choices=[('read', 'Read'), ('write', 'Write'), ('destructive', 'Destructive')], default='destructive', max_length=12)),
                ('declared_retry', accounts.fields.JSONTextField(blank=True, null=True)),
                ('override_side_effects', models.CharField(blank=True, choices=[('read', 'Read'), ('write', 'Write'), ('destructive', 'Destructive')], max_length=12)),
                ('override_retry', accounts.fields.JSONTextField(blank=True, null=True)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
                ('server', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='tools', to='catalog.server')),
            ],
        ),
        migrations.CreateModel(
            name='UserGrant',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('active', models.BooleanField(default=True)),
                ('source', models.CharField(blank=True, max_length=100)),
                ('overridden', models.BooleanField(default=False)),
                ('allowed_tool_codes', models.JSONField(blank=True, null=True)),
                ('agent', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='user_grants', to='catalog.agent')),
                ('member', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='grants', to='accounts.member')),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
        ),
        migrations.AddConstraint(
            model_name='agent',
            constraint=models.UniqueConstraint(fields=('org', 'code'), name='one_agent_per_code'),
        ),
        migrations.AddConstraint(
            model_name='rule',
            constraint=models.UniqueConstraint(fields=('org', 'name'), name='one_rule_per_name'),
        ),
        migrations.AddConstraint(
            model_name='server',
            constraint=models.UniqueConstraint(fields=('org', 'code'), name='one_server_per_code'),
        ),
        migrations.AddConstraint(
            model_name='permission',
            constraint=models.UniqueConstraint(fields=('org', 'code'), name='one_permission_per_code'),
        ),
        migrations.AddConstraint(
            model_name='tool',
            constraint=models.UniqueConstraint(fields=('org', 'code'), name='one_tool_per_code'),
        ),
        migrations.AddConstraint(
            model_name='tool',
            constraint=models.UniqueConstraint(fields=('org', 'mcp_name'), name='one_tool_per_mcp_name'),
        ),
        migrations.AddConstraint(
            model_name='usergrant',
            constraint=models.UniqueConstraint(fields=('member', 'agent'), name='one_grant_per_member'),
        ),
    ]
