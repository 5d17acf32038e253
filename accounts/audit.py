"""The audit log. Write an event in the transaction that makes the change."""

import json
from collections.abc import Mapping
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.db.models import Model
from django.dispatch import Signal

from accounts.models import AuditEvent, ManagedModel, Member
from core.fields import EncryptedField, sanitize_text

row_edited = Signal()  # sent by `update_and_record` in its transaction, with `row` and `field_names`


def build_event(action: str, *, subject: Model, by: Member | None, **data: Any) -> AuditEvent:
    """Build an unsaved event, for `bulk_create`. `subject` is an organization or has an `org_id`."""
    return AuditEvent(
        org_id=getattr(subject, "org_id", subject.pk),
        action=action,
        actor=by.name if by else "",
        route=by.route if by else "",
        subject_type=subject._meta.model_name or "",
        subject_id=str(subject.pk),
        subject=sanitize_text(str(subject), 400),
        data=json.loads(json.dumps(data, cls=DjangoJSONEncoder)),
    )


def record_event(action: str, *, subject: Model, by: Member | None, **data: Any) -> None:
    build_event(action, subject=subject, by=by, **data).save()


def diff_fields(row: Model, values: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return (before, after) for each field of `row` that `values` would change. Secret values are masked."""
    changes: dict[str, tuple[Any, Any]] = {}
    old_values = {name: getattr(row, name) for name, after in values.items() if getattr(row, name) != after}
    new_values = redact_fields(row, values)
    for name, before in redact_fields(row, old_values).items():
        after = new_values[name]
        field = row._meta.get_field(name)
        if isinstance(field, EncryptedField) and name not in getattr(row, "MASKED", ()):
            changes[name] = ("(secret)", "(another secret)")
        elif field.is_relation:
            changes[name] = (before and str(before), after and str(after))
        else:
            changes[name] = (before, after)
    return changes


def redact_fields(row: Model, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Remove secrets from `values` with `row.redact_values`, if the model defines that method."""
    return row.redact_values(values) if hasattr(row, "redact_values") else values


def update_and_record(action: str, row: Model, *, by: Member | None, **values: Any) -> bool:
    """Save `values` to `row` and record the old and new values as `action`. Return whether any value changed."""
    changes = diff_fields(row, values)
    if not changes:
        return False
    if isinstance(row, ManagedModel) and row.source:
        values.setdefault("overridden", True)
    for name, value in values.items():
        setattr(row, name, value)
    row.save(update_fields=list(values))
    record_event(action, subject=row, by=by, changes=changes)
    row_edited.send(type(row), row=row, field_names=changes.keys())
    return True
