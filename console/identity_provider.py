"""OpenID Connect sign-in: linking provider accounts to users, and mapping their groups to roles."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from allauth.core.exceptions import ImmediateHttpResponse
from allauth.socialaccount.adapter import DefaultSocialAccountAdapter
from allauth.socialaccount.models import SocialAccount
from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone

from accounts.actions.invitations import validate_email_address
from accounts.actions.members import add_member, deactivate_member, grant_role, reinstate_member, revoke_role
from accounts.adapters import reject_sign_in
from accounts.models import Invitation, Member, Organization, Role, User
from core.exceptions import ConflictError, ForbiddenError, UserFacingError

log = logging.getLogger(__name__)

Roles = set[tuple[str, str]]  # (role name, server code or "")


class ProviderAdapter(DefaultSocialAccountAdapter):  # type: ignore[misc]
    def pre_social_login(self, request: HttpRequest, sociallogin: Any) -> None:
        sociallogin.state["process"] = "login"  # the link that starts a sign-in could ask to "connect" accounts
        try:
            sociallogin.user = authenticate_account(sociallogin.account)
        except UserFacingError as error:
            raise ImmediateHttpResponse(reject_sign_in(request, str(error))) from error

    def on_authentication_error(self, request: HttpRequest, provider: Any, **details: Any) -> None:
        if details["exception"]:
            log.warning("A sign-in at the identity provider failed: %s", details["exception"])
        reason = f"Signing in with {settings.OIDC_NAME} was cancelled or failed. Try again."
        raise ImmediateHttpResponse(reject_sign_in(request, reason))


def authenticate_account(account: SocialAccount) -> User:
    """Link `account` to a user and synchronize their roles. Raise unless they are a member or invited."""
    from provisioning.offboarding import (
        track_access_changes,  # deferred: it imports every app, and allauth loads this module for each command
    )

    claims = {**account.extra_data.get("id_token", {}), **account.extra_data.get("userinfo", {})}
    roles_by_org = _map_groups_to_roles(claims)
    with transaction.atomic():
        user: User = account.user if account.pk else _link_account(account, claims, bool(roles_by_org))
        # A superuser keeps their password and never expires, so that they can sign in while the provider is down.
        if not user.is_superuser:
            user.provider_signed_in_at = timezone.now()
            if user.has_usable_password():
                user.set_unusable_password()
            user.unproven = False
            user.save(update_fields=["provider_signed_in_at", "password", "unproven"])
    member_org_ids = Member.objects.filter(user=user).values("org")
    for org in Organization.objects.filter(Q(slug__in=roles_by_org) | Q(pk__in=member_org_ids)):
        with track_access_changes(org, by=None, scope=Member.objects.filter(org=org, user=user)):
            _sync_group_roles(org, user, roles_by_org.get(org.slug, set()))
    if not _is_member_or_invited(user.email):
        raise _build_not_member_error(user.email)
    return user


def _map_groups_to_roles(claims: Mapping[str, Any]) -> dict[str, Roles]:
    groups_claim = claims.get(settings.OIDC_GROUPS_CLAIM)
    if groups_claim is None and settings.OIDC_GROUPS and _omits_groups(claims):
        raise ForbiddenError(
            f"{settings.OIDC_NAME} left out the `{settings.OIDC_GROUPS_CLAIM}` claim, usually because you are in too "
            "many groups, so your roles cannot be checked. Nothing was changed. Ask its administrator to send only "
            "the groups that are assigned to this application.",
            code="groups_claim_omitted",
        )
    groups = groups_claim if isinstance(groups_claim, list) else [groups_claim]
    roles_by_org = defaultdict(set)
    for group, slug, role, server in settings.OIDC_GROUPS:
        if group in groups:
            roles_by_org[slug].add((role, server))
    return dict(roles_by_org)


def _omits_groups(claims: Mapping[str, Any]) -> bool:
    """Whether the groups exist but were not sent: OpenID Connect Core 5.6.2, or Entra ID's `hasgroups`."""
    external_claims = claims.get("_claim_names")
    if isinstance(external_claims, dict) and settings.OIDC_GROUPS_CLAIM in external_claims:
        return True
    return settings.OIDC_GROUPS_CLAIM == "groups" and claims.get("hasgroups") in (True, "true")


def _link_account(account: SocialAccount, claims: Mapping[str, Any], has_group_roles: bool) -> User:
    if not claims.get("email"):
        raise ForbiddenError(
            "The identity provider sent no email address. The host's operator can check its scopes.",
            code="email_claim_missing",
        )
    email = validate_email_address(str(claims["email"]))
    if not settings.OIDC_TRUST_EMAIL and claims.get("email_verified") not in (True, "true"):
        raise ForbiddenError(
            f"The identity provider has not verified {email}. Verify it there, and sign in again.",
            code="email_not_verified",
        )
    if not has_group_roles and not _is_member_or_invited(email):
        raise _build_not_member_error(email)
    user = User.objects.select_for_update(no_key=True).get(pk=User.objects.get_or_create_by_email(email).pk)
    if SocialAccount.objects.filter(user=user).exists():
        raise ForbiddenError(
            f"{email} belongs to another account at the identity provider. Ask the host's operator.",
            code="account_already_linked",
        )
    account.user = user
    account.save()
    return user


def _is_member_or_invited(email: str) -> bool:
    invitations = Invitation.objects.filter(email=email, expires_at__gt=timezone.now())
    return Member.objects.filter(user__email=email, active=True).exists() or invitations.exists()


def _build_not_member_error(email: str) -> ForbiddenError:
    return ForbiddenError(
        f"{email} is not an active member of any organization here. Ask an admin to invite you.", code="not_a_member"
    )


def _sync_group_roles(org: Organization, user: User, group_roles: Roles) -> None:
    """Grant and revoke group-derived roles to match `group_roles`. An admin's grants and suspensions stay."""
    member = Member.objects.filter(org=org, user=user).first()
    current_roles = Role.objects.filter(org=org, member__user=user, active=True)
    missing = group_roles - {(role.name, role.server) for role in current_roles}
    extra = {(role.name, role.server) for role in current_roles if role.from_groups} - group_roles
    if member is None:
        with transaction.atomic():
            member = add_member(org, user, [], by=None)
            Member.objects.filter(pk=member.pk).update(from_groups=True)
    elif not member.active:
        with org.change_atomically():
            member.refresh_from_db()
            if not (group_roles and member.from_groups):
                return
            reinstate_member(member, by=None, from_groups=True)
    for name, server in sorted(missing):
        grant_role(member, name, server, by=None, from_groups=True)
    try:
        for name, server in sorted(extra, key=lambda role: role == ("admin", "")):
            revoke_role(member, name, server, by=None)
        if member.from_groups and not group_roles:
            deactivate_member(member, by=None, from_groups=True)
    except ConflictError as last_admin_error:
        log.warning("Their groups no longer allow it, but %s", last_admin_error)
