"""Members, service accounts and their roles."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.db.models import Prefetch, QuerySet

from accounts.audit import update_and_record
from accounts.models import Member, Organization, Role, User
from core.exceptions import ConflictError, UserFacingError
from core.validation import normalize_name, validate_name


def get_active_member(org: Organization, name: str) -> Member:
    member = Member.objects.filter(org=org, name=normalize_name(name), active=True).first()
    if member is None:
        raise UserFacingError(
            f"{org.slug} has no active member or service account named {name!r}.", code="member_not_found"
        )
    return member


def search_members(org: Organization, search: str = "", role: str = "") -> QuerySet[Member]:
    """Return the members that are not removed, filtered by `search` and `role`, with users and roles prefetched."""
    members = Member.objects.filter(org=org, name__contains=normalize_name(search))
    if role := normalize_name(role):
        members = members.filter(pk__in=Role.objects.filter(org=org, name=role, active=True).values("member"))
    roles = Prefetch("roles", Role.objects.filter(active=True))
    return members.exclude(active=False, removed=True).select_related("user", "org").prefetch_related(roles)


def add_member(org: Organization, user: User, roles: Iterable[str], *, by: Member | None) -> Member:
    with org.change_atomically():
        return _activate_membership(org, user.email, user, roles, by)


def add_service_account(org: Organization, name: str, roles: Iterable[str], *, by: Member) -> Member:
    name = validate_name(name, "a service account")
    with org.change_atomically():
        if search_members(org).filter(name=name).exists():
            raise ConflictError(
                f"There is a service account named {name} already. Pick another name.",
                code="service_account_name_taken",
            )
        return _activate_membership(org, name, None, roles, by)


def _activate_membership(
    org: Organization, name: str, user: User | None, roles: Iterable[str], by: Member | None
) -> Member:
    member, _ = Member.objects.get_or_create(org=org, name=name, defaults={"user": user, "active": False})
    update_and_record("member.added", member, by=by, active=True, removed=False, from_groups=False)
    for role in roles:
        grant_role(member, role, by=by)
    return member


def grant_role(member: Member, name: str, server: str = "", *, by: Member | None, from_groups: bool = False) -> None:
    """Grant the role `name` organization-wide or, if `server` is a server code, on that server only."""
    name = validate_name(name, "a role")
    if name == "user":
        return  # every member has this role implicitly
    with member.org.change_atomically():
        role, _ = Role.objects.get_or_create(
            org=member.org, member=member, name=name, server=server, defaults={"active": False}
        )
        if not (role.active and from_groups):  # a manually granted role must not become group-managed
            update_and_record("role.given", role, by=by, active=True, from_groups=from_groups)


def revoke_role(member: Member, name: str, server: str = "", *, by: Member | None) -> None:
    name, server = normalize_name(name), normalize_name(server)
    with member.org.change_atomically():
        if name == "admin" and not server:
            _check_not_last_admin(member)
        for role in Role.objects.filter(member=member, name=name, server=server):
            update_and_record("role.taken", role, by=by, active=False)


def is_last_admin(member: Member) -> bool:
    return _get_admins(member.org_id) == [member]


@contextmanager
def require_remaining_admin(org: Organization, *, by: Member | None) -> Iterator[None]:
    """Raise `ConflictError` if the block leaves `org` without an admin.

    If `by` is None (the command line, which can issue invitations), an admin who has not joined yet is sufficient.
    """
    admins_before = _get_admins(org.pk)
    yield
    admins_after = _get_admins(org.pk)
    if admins_before and (
        not admins_after or (by and admins_before[0].can_sign_in and not admins_after[0].can_sign_in)
    ):
        qualifier = " who has joined" if admins_after else ""
        raise ConflictError(
            f"Nothing was changed, because {org.slug} would be left without an admin{qualifier}. "
            f"Keep {' or '.join(map(str, admins_before[:3]))} as one, or name another.",
            code="last_admin",
        )


def _get_admins(org_id: int) -> list[Member]:
    """Return the admins who can sign in or, if there are none, the admins who have not joined yet."""
    roles = Role.objects.filter(org_id=org_id, name="admin", server="", active=True)
    members = Member.objects.filter(pk__in=roles.values("member"), active=True, user__isnull=False)
    admins = list(members.select_related("user").order_by("name"))
    return [admin for admin in admins if admin.can_sign_in] or admins


def _check_not_last_admin(member: Member) -> None:
    # Callers hold the lock of `change_atomically`, so two admins cannot both pass this check concurrently.
    if is_last_admin(member):
        raise ConflictError(
            f"{member} is the last admin of {member.org}. Make someone who has joined an admin first.",
            code="last_admin",
        )


def deactivate_member(member: Member, *, by: Member | None, from_groups: bool = False) -> None:
    """Deactivate `member`. Call it inside `provisioning.offboarding.track_access_changes`, which ends their work."""
    with member.org.change_atomically():
        _check_not_last_admin(member)
        member.refresh_from_db()
        update_and_record("member.suspended", member, by=by, active=False, from_groups=from_groups)


def reinstate_member(member: Member, *, by: Member | None, from_groups: bool = False) -> None:
    with member.org.change_atomically():
        member.refresh_from_db()
        if member.state == "removed":
            raise ConflictError(f"{member} has been removed. Invite them again instead.", code="member_removed")
        if not member.active:
            update_and_record("member.reinstated", member, by=by, active=True, removed=False, from_groups=from_groups)
