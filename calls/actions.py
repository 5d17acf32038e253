"""Actions on rules. They are in `calls` because they replay the ledger and backfill windows from it."""

from dataclasses import dataclass

from accounts.audit import record_event, update_and_record
from accounts.models import Member, Organization
from calls.windows.replay import Replay, backfill_windows, replay_rule
from catalog.models import Tool
from core.exceptions import ConflictError
from policies.definitions import RuleDefinition
from policies.models import Rule
from policies.rule_validation import validate_rule
from policies.snapshot import PolicySnapshot, get_snapshot


@dataclass(frozen=True)
class RuleTrial:
    rule: Rule  # unsaved
    tools: list[Tool]
    warnings: list[str]
    replay: Replay


def try_rule(snapshot: PolicySnapshot, definition: RuleDefinition) -> RuleTrial:
    """Validate `definition` and replay it against recent calls, without saving it."""
    rule, tools = Rule(**definition.to_field_values()), snapshot.match_tools(definition.tool_codes)
    warnings = validate_rule(rule, tools)
    role, servers = rule.role or "reviewer", sorted({tool.server.code for tool in tools})
    servers_below_quorum = [server for server in servers if len(snapshot.get_role_holders(role, server)) < rule.quorum]
    if servers_below_quorum and rule.effect == Rule.Effect.HOLD:
        warnings.append(
            f"Too few people hold the {role} role for {servers_below_quorum[0]}, so what it holds would be refused."
        )
    return RuleTrial(rule, tools, warnings, replay_rule(snapshot, rule))


def save_rule(org: Organization, definition: RuleDefinition, rule: Rule | None = None, *, by: Member | None) -> Rule:
    """Create a rule from `definition`, or update `rule`."""
    values = definition.to_field_values()
    validate_rule(Rule(**values), get_snapshot(org.pk).match_tools(definition.tool_codes))
    with org.change_atomically():
        existing_rule = Rule.objects.filter(org=org, name__iexact=definition.name).first()
        if existing_rule and existing_rule != rule:
            raise ConflictError(
                f"There is already a rule named “{existing_rule.name}”. Edit it, or pick another name.",
                code="rule_name_taken",
            )
        if rule is None:
            rule = Rule.objects.create(org=org, **values)
            record_event(
                "rule.created", subject=rule, by=by, **definition.model_dump(mode="json", exclude_defaults=True)
            )
        else:
            rule.refresh_from_db()
            update_and_record("rule.changed", rule, by=by, **values)
        backfill_windows(org)
    return rule


def set_rule_active(rule: Rule, *, active: bool, by: Member | None) -> None:
    org = rule.org
    with org.change_atomically():
        rule.refresh_from_db()
        update_and_record("rule.switched_on" if active else "rule.switched_off", rule, by=by, active=active)
        backfill_windows(org)
