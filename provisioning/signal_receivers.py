"""Receivers that keep `Declaration` rows consistent with changes made by lower apps."""

from collections.abc import Collection
from typing import Any

from django.db.models import Model

from provisioning.models import Declaration
from schedules.models import StandingAgent


def record_drift(row: Model, field_names: Collection[str], **kwargs: Any) -> None:
    from provisioning.drift import record_edit  # deferred: it imports every app, which most commands do not need

    record_edit(row, field_names)


def backfill_declared_schedule(standing_agent: StandingAgent, **kwargs: Any) -> None:
    """Add the file's schedule to a `Declaration` from release 0.1.0, which lacks it, before an edit replaces it."""
    schedule = {"declared_cron": standing_agent.declared_cron, "declared_timezone": standing_agent.declared_timezone}
    for declaration in Declaration.objects.filter(
        org_id=standing_agent.org_id,
        source=standing_agent.source,
        model_label=StandingAgent._meta.label,
        row_id=standing_agent.pk,
    ):
        declaration.stored_values = schedule | declaration.stored_values
        declaration.save(update_fields=["stored_values"])


def delete_reused_declarations(standing_agent_ids: list[int], **kwargs: Any) -> None:
    Declaration.objects.filter(model_label=StandingAgent._meta.label, row_id__in=standing_agent_ids).delete()


def delete_row_declarations(instance: Model, **kwargs: Any) -> None:
    Declaration.objects.filter(model_label=instance._meta.label, row_id=instance.pk).delete()
