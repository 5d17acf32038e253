from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("gateway", "0003_context_readings")]

    operations = [
        migrations.AddField(
            model_name="connection", name="waits_for_decision", field=models.BooleanField(default=False)
        )
    ]
