"""Drift: rows whose console edits differ from their file. Opens their findings and reconciles them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

from django.db import transaction
from django.db.models import Model, Q, QuerySet

from accounts.actions.members import require_remaining_admin
from accounts.audit import record_event, update_and_record
from accounts.models import ManagedModel, Member, Organization, Role
from calls.windows.replay import backfill_windows
from core.exceptions import ConflictError
from core.organization_urls import reverse_unprefixed
from provisioning.access_impact import preview_impact
from provisioning.merge import find_drifted_fields, merge_values
from provisioning.models import Declaration
from provisioning.offboarding import track_access_changes
from provisioning.plan import ORGANIZATION_FILE_SOURCE
from provisioning.reports import format_value, get_field_label
from schedules.activation import disarm_standing_agent
from schedules.findings import sync_findings
from schedules.models import Finding, StandingAgent
from schedules.schedule_updates import apply_declared_schedule, declare_schedule


@dataclass(frozen=True)
class FieldDrift:
    field: str
    in_force: str
    in_file: str


@dataclass(frozen=True)
class Drift:
    declaration: Declaration
    row: Model
    differences: list[FieldDrift]

    @property
    def subject(self) -> str:
        return _format_subject(self.row)

    @property
    def file(self) -> str:
        kind, _, name = self.declaration.source.partition(":")
        return "the organization's file" if kind == ORGANIZATION_FILE_SOURCE else f"the file of the {kind} {name}"

    @cached_property
    def impact_summary(self) -> str:
        """The work that ends if the file's values revoke this membership or role, or ""."""
        if self.declaration.declared_values.get("active", True):
            return ""
        if isinstance(self.row, Role):
            return preview_impact(self.row.member, self.row.name, self.row.server).summarize()
        return preview_impact(self.row).summarize() if isinstance(self.row, Member) else ""

    @property
    def detail(self) -> str:
        clauses = (
            f"{difference.field} is “{difference.in_force[:200]}”, not “{difference.in_file[:200]}”"
            for difference in self.differences
        )
        return f"It was changed in the console, and differs from {self.file}: {'; '.join(clauses)}."


def get_drifted_declarations(org: Organization) -> QuerySet[Declaration]:
    return Declaration.objects.filter(org=org, is_drifted=True)


def compute_drift(declarations: Iterable[Declaration]) -> list[Drift]:
    """Return a `Drift` for each of `declarations` whose row still differs from its declared values."""
    by_type = defaultdict(list)
    for declaration in declarations:
        by_type[declaration.model_class].append(declaration)
    drifts = []
    for model, group in by_type.items():
        related = [field.name for field in model._meta.fields if field.name in ("member", "agent")]
        rows_by_id = model._default_manager.select_related(*related).in_bulk(
            [declaration.row_id for declaration in group]
        )
        for declaration in group:
            row = rows_by_id[declaration.row_id]
            if drifted_fields := find_drifted_fields(row, declaration.declared_values):
                drifts.append(Drift(declaration, row, [_build_field_drift(*item) for item in drifted_fields.items()]))
    return sorted(drifts, key=lambda drift: drift.declaration.pk)


def record_edit(row: Model, field_names: Collection[str]) -> None:
    """Mark `row` as drifted if its file declares one of `field_names`, and update its finding on commit."""
    if not isinstance(row, ManagedModel | Organization):
        return
    source = getattr(row, "source", ORGANIZATION_FILE_SOURCE)
    if isinstance(row, StandingAgent) and not row.active and source.startswith("skill:"):
        return  # a skill folder cannot drop its standing agent, so removing it in the console is final
    edited = {field.attname for field in row._meta.concrete_fields if field.name in field_names}
    declarations = Declaration.objects.filter(
        org_id=getattr(row, "org_id", row.pk),
        source__in=(source, ORGANIZATION_FILE_SOURCE),
        model_label=row._meta.label,
        row_id=row.pk,
    )
    for declaration in declarations:
        # Without `overridden`, the next publish replaces the value.
        persists = declaration.source != source or getattr(row, "overridden", True)
        if persists and edited.intersection(declaration.declared_values):
            if find_drifted_fields(row, declaration.declared_values):
                declarations.filter(pk=declaration.pk).update(is_drifted=True)
            # After the commit, because the caller may hold row locks that come after the organization's.
            transaction.on_commit(partial(_refresh_row_finding, declaration.org, row), robust=True)


def refresh_drift_findings(org: Organization) -> None:
    """Keep one open finding for each drifted row of `org`, and close the others."""
    _update_findings(org, get_drifted_declarations(org), Finding.objects.all())


def refresh_all_drift_findings() -> None:
    """Periodic job: a row may have been renamed or changed source, or a process may have died after its commit."""
    has_drift = Q(pk__in=Declaration.objects.filter(is_drifted=True).values("org"))
    has_finding = Q(pk__in=Finding.objects.filter_open().filter(kind=Finding.Kind.FILE_MISMATCH).values("org"))
    for org in Organization.objects.filter(has_drift | has_finding):
        refresh_drift_findings(org)


def _refresh_row_finding(org: Organization, row: Model) -> None:
    declarations = get_drifted_declarations(org).filter(model_label=row._meta.label, row_id=row.pk)
    _update_findings(org, declarations, Finding.objects.filter(subject=_format_subject(row)[:400]))


def _update_findings(org: Organization, declarations: QuerySet[Declaration], existing: QuerySet[Finding]) -> None:
    kind, link = Finding.Kind.FILE_MISMATCH, reverse_unprefixed("file_mismatches")
    with transaction.atomic():
        org.lock_row()  # otherwise a stale read could clear the mark of a concurrent edit
        drifts = compute_drift(declarations)
        resolved_ids = {declaration.pk for declaration in declarations} - {drift.declaration.pk for drift in drifts}
        get_drifted_declarations(org).filter(pk__in=resolved_ids).update(is_drifted=False)
        findings = {
            drift.subject: Finding(kind=kind, subject=drift.subject[:400], detail=drift.detail, link=link)
            for drift in drifts
        }
        sync_findings(org, existing.filter(kind=kind), findings.values())


def _format_subject(row: Model) -> str:
    return f"{row._meta.verbose_name} {row}"


def reconcile_drift(declaration: Declaration, *, use_file: bool, by: Member) -> Drift:
    """Apply the file's values if `use_file`, or else keep the console's until the file is applied again."""
    org = declaration.org
    with org.change_atomically(), require_remaining_admin(org, by=by), track_access_changes(org, by=by):
        drifts = compute_drift(get_drifted_declarations(org).filter(pk=declaration.pk))
        if not drifts:
            raise ConflictError("Nothing was changed: this has been reconciled already.", code="already_reconciled")
        drift = drifts[0]
        if use_file:
            _apply_file_values(drift, by)
        else:
            record_event("file_mismatch.kept", subject=drift.row, by=by, detail=drift.detail)
        get_drifted_declarations(org).filter(pk=declaration.pk).update(is_drifted=False)
    refresh_drift_findings(org)
    return drift


def _apply_file_values(drift: Drift, by: Member) -> None:
    row, declared_values = drift.row, drift.declaration.declared_values
    values: dict[str, Any] = (
        merge_values(row, {}, declared_values, edited_fields=())
        if declared_values.get("active", True)
        else {"active": False}
    )
    if isinstance(row, ManagedModel) and row.source == drift.declaration.source:
        values["overridden"] = False
    previous_timing = row.declared if isinstance(row, StandingAgent) else None
    update_and_record("file_mismatch.reconciled", row, by=by, **values)
    if isinstance(row, StandingAgent):  # the sweep rearms it after a dry run of the new definition
        disarm_standing_agent(row, retry_in=timedelta(0))
        if row.declared != previous_timing:
            declare_schedule(row, row.declared, by=by)
        apply_declared_schedule(row, by=by)
    backfill_windows(drift.declaration.org)


def _build_field_drift(field: str, pair: tuple[Any, Any]) -> FieldDrift:
    if field == "active":
        return FieldDrift("state", *("on" if is_active else "off" for is_active in pair))
    return FieldDrift(get_field_label(field), *map(format_value, pair))
