"""Synchronizing rows with a file's declarations, and recording each change."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.db.models import Model, QuerySet

from accounts.audit import build_event, diff_fields, redact_fields
from accounts.models import AuditEvent, ManagedModel, Member, Organization
from core.crypto import compute_keyed_digest
from core.exceptions import UserFacingError
from provisioning.merge import Values, find_drifted_fields, get_field_default, merge_values
from provisioning.models import Declaration

Row = TypeVar("Row", bound=ManagedModel)
Key = TypeVar("Key")

ORGANIZATION_FILE_SOURCE = "file"  # `source` of the rows that an organization file creates
UNLISTED_SUFFIX = "-unlisted"  # ends the digest of a diff that lacks the tools of a command that was not started
SUMMARY_FIELDS = (
    "address",
    "command",
    "declared_side_effects",
    "commit_mode",
    "tool_codes",
    "allowed_tool_codes",
    "roles",
    "effect",
    "when",
    "declared_cron",
)


@dataclass(frozen=True)
class Change:
    verb: str  # added, restored, changed or removed
    kind: str
    name: str
    fields: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    gist: Values = field(default_factory=dict)  # the `SUMMARY_FIELDS` of an added or restored row

    def __str__(self) -> str:
        sign = {"added": "+", "restored": "+", "changed": "~", "removed": "-"}[self.verb]
        details = ["restored", *self.fields] if self.verb == "restored" else list(self.fields)
        return f"{sign} {self.kind} {self.name}" + (f" ({', '.join(details)})" if details else "")


@dataclass
class ChangeSet:
    org: Organization
    by: Member | None
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    loosened: list[str] = field(default_factory=list)  # one line for each tool whose calls need fewer approvals
    hinted_reads: list[str] = field(default_factory=list)  # tools that count as reads only by an MCP server's hint
    touched: dict[str, list[str]] = field(default_factory=dict)
    unlisted_notes: list[str] = field(default_factory=list)  # one for each command that was not started
    _content: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    _events: list[AuditEvent] = field(default_factory=list)

    @property
    def digest(self) -> str:
        """Equal for two runs that make the same changes, with the same effect on approvals."""
        digest = compute_keyed_digest("changes", repr([self._content.hexdigest(), self.changes, self.loosened]))[:32]
        return digest + (UNLISTED_SUFFIX if self.unlisted_notes else "")

    def sync_rows(
        self,
        rows: QuerySet[Row],
        key: Callable[[Row], Key],
        declared: Mapping[Key, Values],
        source: str,
        editable: Collection[str] | None = None,
    ) -> dict[Key, Row]:
        """Create, update and deactivate the `rows` that `source` manages so that they match `declared`.

        `editable` names the fields that the console can override. None means every field.
        """
        existing = {key(row): row for row in rows.filter(org=self.org).order_by("pk")}
        added = {
            name: rows.model(org=self.org, source=source, **values)
            for name, values in declared.items()
            if name not in existing
        }
        rows.bulk_create(added.values(), batch_size=500)
        with self._edit_declarations(rows.model, source) as get_declaration:
            for name, row in added.items():
                get_declaration(row).declared_values = _get_overridable_values(
                    {"active": True} | _to_column_values(row, declared[name]), editable
                )
                self.add_change("added", row, declared[name])
            for name, row in existing.items():
                if name in declared:
                    self._claim_row(row, source)
                    self._apply_declaration(
                        row, get_declaration(row), {"active": True} | _to_column_values(row, declared[name]), editable
                    )
                elif row.source == source:
                    self._deactivate_row(row, get_declaration(row))
        return {name: existing.get(name) or added[name] for name in declared}

    def sync_overrides(self, rows: QuerySet[Any], declared: Mapping[int, Values]) -> None:
        """Set `declared` fields, by primary key, on rows of another source, and reset fields no longer declared."""
        previous = Declaration.objects.filter(
            org=self.org, source=ORGANIZATION_FILE_SOURCE, model_label=rows.model._meta.label
        )
        with self._edit_declarations(rows.model, ORGANIZATION_FILE_SOURCE) as get_declaration:
            for pk, row in sorted(rows.in_bulk({*declared, *previous.values_list("row_id", flat=True)}).items()):
                before, values = get_declaration(row).declared_values, declared.get(pk, {})
                edited_fields = [
                    name for name in values if getattr(row, name) != before.get(name, get_field_default(row, name))
                ]
                self.update_row(row, merge_values(row, before, values, edited_fields))
                self._store_declaration(row, get_declaration(row), values)

    def update_row(self, row: Model, values: Values) -> None:
        if changed := diff_fields(row, values):
            for name in changed:
                setattr(row, name, values[name])
            row.save(update_fields=list(changed))
            if changed == {"active": (True, False)}:
                self.add_change("removed", row, {})
            else:
                self.add_change(
                    "restored" if changed.get("active") == (False, True) else "changed", row, values, changed
                )

    def add_change(
        self, verb: str, row: Model, values: Values, changed: Mapping[str, tuple[Any, Any]] | None = None
    ) -> None:
        kind = str(row._meta.verbose_name)
        changed_fields = {name: pair for name, pair in (changed or {}).items() if name != "active" or verb == "changed"}
        redacted = redact_fields(row, values)
        gist = {name: redacted[name] for name in SUMMARY_FIELDS if verb in ("added", "restored") and redacted.get(name)}
        self.changes.append(Change(verb, kind, str(row), changed_fields, gist))
        # Foreign keys are excluded, because a new row has different ids in a dry run and in the real run.
        self._content.update(repr([value for name, value in values.items() if not name.endswith("_id")]).encode())
        action, source = f"{kind.replace(' ', '_')}.{verb}", getattr(row, "source", ORGANIZATION_FILE_SOURCE)
        self._events.append(build_event(action, subject=row, by=self.by, source=source, changes=changed or {}))

    def save_events(self) -> None:
        """Write the changes to the audit log."""
        AuditEvent.objects.bulk_create(self._events, batch_size=500)

    def _claim_row(self, row: ManagedModel, source: str) -> None:
        """Make `source` manage `row`. Only the organization file can take over a row, and only an unmanaged one."""
        if row.source == source:
            return
        # A server that was published by itself is its own source, and the file may come to list it.
        is_claimable = not row.source or row.source == f"server:{row}" or not (row.active or row.overridden)
        if source != ORGANIZATION_FILE_SOURCE or not is_claimable:
            owner = {"": "the console", ORGANIZATION_FILE_SOURCE: "the organization's file"}.get(
                row.source, row.source.replace(":", " ")
            )
            raise UserFacingError(
                f"The {row._meta.verbose_name} {row} belongs to {owner}, which published it first.",
                code="managed_by_other_source",
            )
        row.overridden, row.source = row.overridden or not row.source, source
        row.save(update_fields=["overridden", "source"])

    def _apply_declaration(
        self, row: ManagedModel, declaration: Declaration, declared: Values, editable: Collection[str] | None
    ) -> None:
        before, overridable = declaration.declared_values, _get_overridable_values(declared, editable)
        edited_fields = [
            name
            for name in overridable
            if row.overridden and (name not in before or before[name] != getattr(row, name))
        ]
        self.update_row(row, merge_values(row, before, declared, edited_fields))
        self._store_declaration(row, declaration, overridable)
        _set_overridden(row, declaration.is_drifted)

    def _deactivate_row(self, row: ManagedModel, declaration: Declaration) -> None:
        before = declaration.declared_values
        if before.get("active", True) or not row.overridden:  # else it was reactivated in the console
            self.update_row(row, {"active": False})
        self._store_declaration(row, declaration, before | {"active": False})
        _set_overridden(row, declaration.is_drifted)

    def _store_declaration(self, row: Model, declaration: Declaration, declared: Values) -> None:
        drifted_fields = find_drifted_fields(row, declared)
        declaration.declared_values, declaration.is_drifted = declared, bool(drifted_fields)
        if drifted_fields:
            self.notes.append(
                f"The {row._meta.verbose_name} {row} was changed in the console, and differs from its file in: "
                f"{', '.join(drifted_fields)}. That stays, as a finding, until an admin reconciles it."
            )

    @contextmanager
    def _edit_declarations(self, model: type[Model], source: str) -> Iterator[Callable[[Model], Declaration]]:
        """Yield a function that gets or creates a row's declaration. On exit, save the changed declarations."""
        scope = {"org": self.org, "source": source, "model_label": model._meta.label}
        declarations = {declaration.row_id: declaration for declaration in Declaration.objects.filter(**scope)}
        original_states = {
            pk: (declaration.stored_values, declaration.is_drifted) for pk, declaration in declarations.items()
        }

        def get_declaration(row: Model) -> Declaration:
            if row.pk not in declarations:
                declarations[row.pk] = Declaration(row_id=row.pk, **scope)
            return declarations[row.pk]

        yield get_declaration
        stale = [
            declaration
            for pk, declaration in declarations.items()
            if pk in original_states and original_states[pk] != (declaration.stored_values, declaration.is_drifted)
        ]
        Declaration.objects.bulk_create(
            [declaration for pk, declaration in declarations.items() if pk not in original_states], batch_size=500
        )
        for declaration in stale:
            declaration.save(update_fields=["stored_values", "is_drifted"])


def _to_column_values(row: Model, values: Values) -> dict[str, Any]:
    """Return `values` with each related object replaced by its primary key, under the column's name."""
    related = {column.name: column.attname for column in row._meta.fields if column.is_relation}
    return {related.get(name, name): value and value.pk if name in related else value for name, value in values.items()}


def _get_overridable_values(values: Values, editable: Collection[str] | None) -> dict[str, Any]:
    """Return the subset of `values` that the console can override."""
    return {name: value for name, value in values.items() if editable is None or name in editable}


def _set_overridden(row: ManagedModel, overridden: bool) -> None:
    if row.overridden != overridden:
        row.overridden = overridden
        row.save(update_fields=["overridden"])
