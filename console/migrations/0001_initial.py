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
            name='KeyCheck',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('value', core.fields.EncryptedField(default=True)),
            ],
        ),
        migrations.CreateModel(
            name='WorkerPulse',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=300, unique=True)),
                ('at', models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name='Channel',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=64)),
                ('kind', models.CharField(choices=[('chat', 'Chat (a Slack-style incoming webhook)'), ('webhook', 'Signed webhook')], max_length=10)),
                ('url', core.fields.EncryptedField()),
                ('host', models.CharField(max_length=300)),
                ('host_approved', models.BooleanField(default=False)),
                ('secret', core.fields.EncryptedField(null=True)),
                ('events', models.JSONField(default=list)),
                ('active', models.BooleanField(default=True)),
                ('org', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('org', 'name'), name='one_channel_per_name')],
            },
        ),
        migrations.CreateModel(
            name='Delivery',
            fields=[
                ('id', models.UUIDField(default=core.fields.generate_uuid7, primary_key=True, serialize=False)),
                ('action', models.CharField(max_length=64)),
                ('body', core.fields.EncryptedField()),
                ('link', models.CharField(blank=True, max_length=500)),
                ('while_held', models.UUIDField(null=True)),
                ('state', models.CharField(choices=[('queued', 'Queued'), ('delivered', 'Delivered'), ('failed', 'Failed'), ('dropped', 'No longer needed')], default='queued', max_length=10)),
                ('attempts', models.PositiveIntegerField(default=0)),
                ('detail', models.TextField(blank=True)),
                ('batch', models.UUIDField(null=True)),
                ('due_at', models.DateTimeField(null=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('channel', models.ForeignKey(db_index=False, null=True, on_delete=django.db.models.deletion.CASCADE, related_name='deliveries', to='console.channel')),
                ('member', models.ForeignKey(db_index=False, null=True, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.member')),
                ('org', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.organization')),
            ],
            options={
                'indexes': [models.Index(fields=['org', 'id'], name='deliveries_of_org'), models.Index(fields=['channel', 'id'], name='deliveries_of_channel'), models.Index(condition=models.Q(('due_at__isnull', False)), fields=['due_at'], name='deliveries_due'), models.Index(condition=models.Q(('batch__isnull', False)), fields=['batch'], name='deliveries_in_batch')],
            },
        ),
    ]
