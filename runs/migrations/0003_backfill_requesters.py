"""Give calls and runs that can still be approved their full set of requesters, and exclude those from quorums."""

from django.db import migrations
from django.db.models import Q

DECIDABLE_STATES = ("held", "approved", "running", "unknown", "expired")
OPEN_STATUSES = ("queued", "running", "waiting")


def exclude_requesters_from_quorums(apps, schema_editor):
    calls = apps.get_model("calls", "Call").objects
    for call_id, holds in calls.filter(state__in=DECIDABLE_STATES).values_list("pk", "hold_data"):
        if any(hold["quorum"] > 1 for hold in holds or ()):
            updated = [hold | {"second_person": hold["second_person"] or hold["quorum"] > 1} for hold in holds]
            calls.filter(pk=call_id).update(hold_data=updated)


def record_starters(apps, schema_editor):
    """Only the audit log knows who pressed Run now: its event was written just before the run was created."""
    runs, members = apps.get_model("runs", "Run").objects, apps.get_model("accounts", "Member").objects
    calls = apps.get_model("calls", "Call").objects.filter(state__in=DECIDABLE_STATES)
    events = apps.get_model("accounts", "AuditEvent").objects.filter(action="standing_agent.run_now")
    manual_runs = runs.filter(origin="standing", scheduled_for=None, dry=False)
    affected_runs = manual_runs.filter(Q(status__in=OPEN_STATUSES) | Q(pk__in=calls.values("run_id")))
    for run in affected_runs.only("org_id", "standing_agent", "created_at"):
        earlier_events = events.filter(org_id=run.org_id, subject=run.standing_agent, at__lte=run.created_at)
        if event := earlier_events.order_by("at").last():
            starter_ids = list(members.filter(org_id=run.org_id, name=event.actor).values_list("pk", flat=True))
            runs.filter(pk=run.pk).update(starter_ids=starter_ids)
            calls.filter(run_id=run.pk).update(other_requester_ids=starter_ids)


class Migration(migrations.Migration):
    dependencies = [("runs", "0002_run_starters"), ("calls", "0005_requesters")]
    operations = [migrations.RunPython(exclude_requesters_from_quorums), migrations.RunPython(record_starters)]
