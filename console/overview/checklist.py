"""The onboarding checklist, from an empty install to the first approved write."""

from dataclasses import dataclass

from django.urls import reverse

from accounts.models import Member, Token
from approvals.models import Decision
from policies.snapshot import get_snapshot


@dataclass(frozen=True)
class ChecklistStep:
    title: str
    advice: str
    action: str
    url: str
    done: bool


def build_checklist(member: Member) -> list[ChecklistStep]:
    """Return the onboarding steps, or [] if `member` is not an admin or the organization has completed them."""
    snapshot = get_snapshot(member.org_id)
    if not member.has_role("admin") or Decision.objects.filter(member__org_id=member.org_id).exists():
        return []
    agents = [agent for agent in snapshot.agents.values() if agent.active]
    steps = [
        ChecklistStep(
            "Add a server",
            "An MCP server's address or command, an OpenAPI document, or an app's manifest.",
            "Add a server",
            reverse("new_server"),
            any(tool.server.kind in ("http", "remote", "local") for tool in snapshot.tools.values()),
        ),
        ChecklistStep(
            "Enable an agent, and opt in",
            "An agent claims tools. You pick which of them it may use, and its writes wait for approval.",
            "Enable an agent" if agents else "Make an agent",
            reverse("agents" if agents else "new_agent"),
            any(not snapshot.org_grants.keys().isdisjoint(agent_ids) for agent_ids in snapshot.user_grants.values()),
        ),
        ChecklistStep(
            "Connect a client",
            "Paste one address into Claude, ChatGPT, Cursor or VS Code.",
            "Connect",
            reverse("connect"),
            Token.objects.filter(member__org_id=member.org_id, scope="mcp", last_used_at__isnull=False).exists(),
        ),
        ChecklistStep(
            "Approve a first write",
            "Ask your assistant to change something. The call waits for you, and then runs once.",
            "Open the approvals",
            reverse("queue"),
            False,
        ),
    ]
    # An organization whose agents all run under `auto` never approves anything, and is set up all the same.
    needs_approvals = any(agent.commit_mode == "hitl" and agent.pk in snapshot.org_grants for agent in agents)
    return [] if all(step.done for step in steps[:-1]) and not needs_approvals else steps
