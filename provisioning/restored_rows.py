"""Rows that a file dropped and restores: their dependent rows are deactivated or reported in the diff."""

from accounts.confirmation import format_members
from accounts.models import Role
from catalog.models import OrgGrant, Tool, UserGrant
from provisioning.plan import ORGANIZATION_FILE_SOURCE, ChangeSet


def review_restored_rows(changes: ChangeSet) -> None:
    def get_names(kind: str) -> set[str]:
        return {change.name for change in changes.changes if (change.verb, change.kind) == ("restored", kind)}

    if agent_codes := get_names("agent") | get_names("org grant"):
        _review_agents(changes, agent_codes)
    if member_names := get_names("member"):
        _review_members(changes, member_names)
    if tool_codes := get_names("tool"):
        overridden = Tool.objects.filter(org=changes.org, active=True).exclude(override_side_effects="")
        changes.notes += [
            f"{code} returns with an admin's override, which sets its side effects to {side_effects}."
            for code, side_effects in overridden.order_by("code").values_list("code", "override_side_effects")
            if code in tool_codes
        ]


def _review_agents(changes: ChangeSet, codes: set[str]) -> None:
    grants = OrgGrant.objects.filter(org=changes.org, active=True, agent__code__in=codes).select_related("agent")
    for grant in grants.order_by("agent__code"):
        opt_ins = UserGrant.objects.filter(agent=grant.agent, active=True, member__active=True)
        names = format_members(sorted(opt_ins.values_list("member__name", flat=True)))
        if grant.source == ORGANIZATION_FILE_SOURCE:
            note = f"{grant.agent} returns enabled, because the organization's file grants it."
        else:
            changes.update_row(grant, {"active": False})
            note = f"{grant.agent} returns disabled. Its page offers the tools that it had before."
        changes.notes.append(note + (f" These members are still opted in: {names}." if names else ""))


def _review_members(changes: ChangeSet, names: set[str]) -> None:
    """The diff already lists the roles and opt-ins that the file gives, so only the others are announced."""
    filters = {"org": changes.org, "active": True, "source": "", "member__name__in": names}
    for member, role in sorted(Role.objects.filter(**filters).values_list("member__name", "name")):
        changes.notes.append(f"{member} returns with the role {role}, which was given in the console.")
    for member, agent in sorted(UserGrant.objects.filter(**filters).values_list("member__name", "agent__code")):
        changes.notes.append(f"{member} returns opted into {agent}, which was done in the console.")
