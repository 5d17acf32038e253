from django.db import migrations, models


def pause_schedules_of_inactive_members(apps, schema_editor):
    schedules = apps.get_model("schedules", "Schedule").objects.filter(standing_agent__member__active=False)
    schedules.update(paused=True, next_fire_at=None)


class Migration(migrations.Migration):
    dependencies = [
        ("schedules", "0005_suspended_policy_finding"),
    ]

    operations = [
        migrations.AddField(
            model_name="schedule",
            name="clock_jump_message",
            field=models.TextField(blank=True, db_default=""),
        ),
        migrations.AddField(
            model_name="standingagent",
            name="runs_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AlterField(
            model_name="finding",
            name="kind",
            field=models.CharField(
                choices=[
                    ("schedule_mismatch", "Schedule mismatch"),
                    ("unresolvable_tool", "Unresolvable tool"),
                    ("not_armed", "Not armed"),
                    ("no_tool_calls", "Ran without calling"),
                    ("failing_runs", "Runs keep failing"),
                    ("lapsed_sign_in", "Lapsed sign-in"),
                    ("lost_channel", "Lost channel"),
                    ("missed_slots", "Missed slots"),
                    ("skipped_slots", "Skipping slots"),
                    ("clock_jump", "Clock jump"),
                    ("unusable_model", "No usable model"),
                    ("late_run", "Late run"),
                    ("broken_schedule", "Broken schedule"),
                    ("failed_run", "Failed run"),
                    ("overran", "Overran"),
                    ("suspended_entry", "Suspended in its scheduler"),
                    ("removed_entry", "Removed from its scheduler"),
                    ("missing_workers", "No worker"),
                    ("silent_scheduler", "Silent scheduler"),
                    ("file_mismatch", "Differs from its file"),
                    ("suspended_policy", "Suspended policy"),
                ],
                max_length=30,
            ),
        ),
        migrations.RunPython(pause_schedules_of_inactive_members, migrations.RunPython.noop),
    ]
