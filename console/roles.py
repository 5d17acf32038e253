"""Role operations that need the catalog's servers and permissions."""

from accounts.actions.members import grant_role
from accounts.models import Member, Role
from catalog.models import Server
from core.exceptions import UserFacingError
from core.validation import normalize_name
from policies.snapshot import PolicySnapshot
from provisioning.offboarding import track_member_access


def grant_scoped_role(member: Member, name: str, server: str, *, by: Member) -> None:
    server = normalize_name(server)
    if server and not Server.objects.filter(org_id=member.org_id, code=server).exists():
        raise UserFacingError(f"There is no server {server!r}, so no role can be held on it.", code="server_not_found")
    with track_member_access(member, by=by):
        grant_role(member, name, server, by=by)


def get_role_suggestions(snapshot: PolicySnapshot) -> list[str]:
    """Return the console's roles, then the role names that have a permission or are assigned to a member."""
    assigned_names = (role.name for roles in snapshot.roles.values() for role in roles)
    other_names = set(assigned_names).union(*snapshot.permissions.values()) - {"user", *Role.CONSOLE}
    return [*Role.CONSOLE, *sorted(other_names)]
