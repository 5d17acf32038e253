"""The example calls under `policy_tests:` in an organization file, which `apply` checks with the preflight."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from django.db.models import Model
from django.utils import timezone
from pydantic import Field, JsonValue

from accounts.models import Organization
from calls.admission import serialize_arguments
from catalog.definitions import Code
from core.documents import Document, DocumentError
from core.exceptions import UserFacingError
from core.validation import Label, Lowercased, StrictModel, Text, suggest_closest_match
from policies.auto_approvals import Mismatch
from policies.callers import Caller, Route
from policies.gates import Gate
from policies.inspection import CallInspection
from policies.preflight import Action, CallHistory, Verdict, preflight
from policies.snapshot import PolicySnapshot, get_snapshot
from provisioning.models import PolicyTest
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet

Row = TypeVar("Row", bound=Model)

MAX_POLICY_TESTS = 1000
MAX_REPORTED_FAILURES = 20


class PolicyTestDefinition(StrictModel):
    name: Annotated[Label, Field(min_length=1)]
    member: Annotated[Text, Lowercased, Field(min_length=1, max_length=254)]
    tool: Code
    arguments: dict[str, JsonValue] = {}
    agent: Code = ""  # as in a chat or a run. Without it, the owner is selected as for a call to /mcp
    expect: Annotated[Literal["run", "hold", "refuse"], Lowercased]


def apply_policy_tests(changes: ChangeSet, document: Document, tests: Sequence[PolicyTestDefinition]) -> None:
    """Save `tests`, and raise `DocumentError` with the line of each that fails. Call it after all other changes."""
    declared = {test.name: {"name": test.name, "definition": test.model_dump(exclude_defaults=True)} for test in tests}
    changes.sync_rows(PolicyTest.objects.all(), lambda row: row.name, declared, ORGANIZATION_FILE_SOURCE)
    if not tests:
        return
    with changes.org.change_atomically():  # a new revision, so that the snapshot has the file's changes
        snapshot = _clear_incident_state(get_snapshot(changes.org.pk))
    failures = []
    for index, test in enumerate(tests):
        with document.locate_errors("policy_tests", index):
            verdict = _evaluate_test(snapshot, test)
        if verdict.action != test.expect:
            cause = (
                f"“{test.name}” expects {test.expect}, and the verdict is {verdict.action}. {_explain_verdict(verdict)}"
            )
            failures.append(document.format_error(("policy_tests", index, "expect"), cause))
    if failures:
        summary = f"{len(failures):,} of {len(tests):,} policy tests failed, so nothing was changed."
        raise DocumentError("\n".join([*failures[:MAX_REPORTED_FAILURES], summary]), code="policy_test_failed")
    changes.notes.append(f"Policy tests: {len(tests):,} passed.")


def serialize_policy_tests(org: Organization) -> list[dict[str, Any]]:
    return [row.definition for row in PolicyTest.objects.filter(org=org, active=True).order_by("pk")]


def _evaluate_test(snapshot: PolicySnapshot, test: PolicyTestDefinition) -> Verdict:
    """Evaluate a first call: windows and limits are empty, no destination is known, and it is not sampled."""
    member_ids = {member.name: pk for pk, member in snapshot.all_members.items()}
    # A misspelled name would be refused too, and the test would pass without testing anything.
    for key, name, known in (
        ("member", test.member, member_ids),
        ("tool", test.tool, snapshot.tools),
        ("agent", test.agent, snapshot.agents),
    ):
        if name and name not in known:
            raise UserFacingError(
                f"there is no {key} {name}.{suggest_closest_match(name, known)}", code=f"{key}_not_found"
            )
    serialize_arguments(test.arguments)  # applies the same limits as admission
    route = Route.CHAT if test.agent else Route.MCP
    caller = Caller(snapshot.org.pk, member_ids[test.member], route, agent=test.agent or None, can_prompt=True)
    history = CallHistory(
        CallInspection(snapshot.org, snapshot.tools[test.tool], test.arguments), timezone.now().date()
    )
    verdict = preflight(snapshot, caller, test.tool, test.arguments, history=history)
    if verdict.gate == Gate.ARGUMENTS:
        raise UserFacingError(verdict.reason, code="policy_test_arguments_invalid")
    return verdict


def _clear_incident_state(snapshot: PolicySnapshot) -> PolicySnapshot:
    """Return `snapshot` without stop switches and suspensions, so that a file can be applied during an incident."""
    return replace(
        snapshot,
        org=_copy_row(snapshot.org, writes_stopped=False),
        agents={code: _copy_row(agent, writes_stopped=False) for code, agent in snapshot.agents.items()},
        auto_approvals=tuple(_copy_row(policy, suspended_at=None) for policy in snapshot.auto_approvals),
        listings={},
        _memoized={},
        _claiming_agents={},
    )


def _copy_row(row: Row, **values: Any) -> Row:
    copied_row = copy(row)
    vars(copied_row).update(values)
    return copied_row


def _explain_verdict(verdict: Verdict) -> str:
    if verdict.action == Action.REFUSE:
        return verdict.reason
    if verdict.action == Action.RUN:
        if verdict.policy:
            return f"The policy “{verdict.policy.name}” approves it."
        return "The tool's read_when is true." if verdict.as_read else f"Nothing holds it under {verdict.owner}."
    if verdict.rules:
        return f"The rule “{verdict.rules[0].name}” holds it."
    reasons = (
        f"The policy “{name}” does not cover it, because {Mismatch(mismatch).description}."
        for name, mismatch in verdict.policy_mismatches.items()
    )
    return " ".join(reasons) or "No policy applies to its tool."
