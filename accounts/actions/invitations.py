"""Single-use invitation links.

One user account is shared by all of that user's organizations, so a link that an admin has seen does not verify the
email address. Such a link sets a password only on an unclaimed account that belongs to no other organization. It marks
the account `unproven`, which denies it access to any organization whose invitation it has not accepted.
"""

import logging
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from allauth.mfa.models import Authenticator
from allauth.socialaccount.models import SocialAccount
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.mail import send_mail
from django.core.validators import validate_email
from django.db import transaction
from django.db.models import QuerySet
from django.template.loader import render_to_string
from django.utils import timezone

from accounts.actions.members import add_member
from accounts.actions.tokens import get_unexpired_tokens, hash_token, revoke_token
from accounts.audit import record_event
from accounts.models import Invitation, Member, Organization, User
from core.exceptions import ConflictError, ForbiddenError, UserFacingError
from core.organization_urls import reverse_unprefixed
from core.validation import validate_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InvitationResult:
    invitation: Invitation
    link: str | None  # None if the link was mailed


def create_invitation(
    org: Organization, email: str, roles: Iterable[str] = (), *, by: Member | None
) -> InvitationResult:
    """Create an invitation, replacing any earlier one for `email`.

    If `by` is None, the caller is the host's operator, and the link is returned instead of mailed.
    """
    email, secret = validate_email_address(email), secrets.token_urlsafe(32)
    should_mail = by is not None and settings.MAIL_IS_SET
    is_by_operator = by is None or (by.route == "console" and by.user is not None and by.user.is_superuser)
    values = {
        "roles": sorted({validate_name(role, "a role") for role in roles}),
        "digest": hash_token(secret),
        "proves_address": should_mail or is_by_operator,
        "invited_by": by and by.author,  # with a service account's token, its issuer sees the link
        "expires_at": timezone.now() + settings.INVITATION_LASTS,
    }
    with transaction.atomic():
        _check_not_suspended(org, email)
        invitation, _ = Invitation.objects.update_or_create(org=org, email=email, defaults=values)
        record_event("invitation.made", subject=invitation, by=by, roles=invitation.roles, mailed=should_mail)
    link = settings.URL + reverse_unprefixed("invitation", secret)
    if should_mail:
        _send_invitation_mail(invitation, link)
    return InvitationResult(invitation, None if should_mail else link)


def validate_email_address(text: str) -> str:
    email = text.strip().lower()
    try:
        validate_email(email if len(email) <= 254 else "")
    except ValidationError:
        raise UserFacingError(f"{text.strip()[:80]!r} is not an email address.", code="invalid_email") from None
    return email


def _check_not_suspended(org: Organization, email: str) -> None:
    if Member.objects.filter(org=org, name=email, active=False, removed=False).exists():
        raise ConflictError(f"{email} is suspended from {org}. An admin can reinstate them.", code="member_suspended")


def _send_invitation_mail(invitation: Invitation, link: str) -> None:
    body = render_to_string("accounts/mail/invitation.txt", {"invitation": invitation, "link": link})
    try:
        send_mail(f"Join {' '.join(invitation.org.name.split())} on Countersign", body, None, [invitation.email])
    except (OSError, ValueError) as error:
        log.warning("Could not mail an invitation: %s", error)
        withdraw_invitation(invitation, by=None)
        raise UserFacingError(
            f"The mail server did not accept the invitation to {invitation}, so it is withdrawn.",
            code="invitation_mail_failed",
        ) from error


def withdraw_invitation(invitation: Invitation, *, by: Member | None) -> None:
    with transaction.atomic():
        if Invitation.objects.filter(pk=invitation.pk).delete()[0]:
            record_event("invitation.withdrawn", subject=invitation, by=by)


def get_pending_invitations(org: Organization) -> QuerySet[Invitation]:
    return Invitation.objects.filter(org=org).select_related("invited_by").prefetch_related("invited_by__roles")


def find_invitation(secret: str) -> Invitation | None:
    invitation = Invitation.objects.filter(digest=hash_token(secret)).first()
    return invitation if invitation and invitation.is_open else None


def can_set_password(invitation: Invitation, user: User | None) -> bool:
    """Return whether the link alone authorizes setting the password of `user`, the account of `invitation.email`."""
    if user is None:
        return True
    if user.uses_provider:
        return False
    other_memberships = user.members.exclude(org_id=invitation.org_id)
    return invitation.proves_address or not (user.is_claimed or user.is_superuser or other_memberships.exists())


def accept_invitation(invitation: Invitation, *, signed_in_user: User | None, password: str | None) -> Member:
    """Consume `invitation` and activate the membership.

    An `unproven` account needs a new `password` even if it is `signed_in_user`, because an admin may know the old one.
    """
    org = invitation.org
    with org.change_atomically():
        if not Invitation.objects.filter(pk=invitation.pk, digest=invitation.digest).delete()[0]:
            raise ConflictError(
                "This invitation has been used or withdrawn. Ask for a new one.", code="invitation_closed"
            )
        _check_not_suspended(org, invitation.email)
        user = User.objects.select_for_update(no_key=True).get(
            pk=User.objects.get_or_create_by_email(invitation.email).pk
        )
        is_owner = signed_in_user is not None and (signed_in_user.pk, signed_in_user.password) == (
            user.pk,
            user.password,
        )
        if not is_owner and not can_set_password(invitation, user):
            raise ForbiddenError(f"Sign in as {invitation.email} to accept this invitation.", code="sign_in_required")
        if not is_owner or user.unproven:
            if not password:
                raise UserFacingError("Choose a password to accept this invitation.", code="password_required")
            user.set_password(password)
            user.unproven = not invitation.proves_address
            user.save(update_fields=["password", "unproven"])
        member = add_member(org, user, invitation.roles, by=invitation.invited_by)
        Member.objects.filter(pk=member.pk).update(accepted=True)
        record_event("invitation.accepted", subject=member, by=member)
    return member


def reset_account(email: str) -> None:
    """Remove all credentials of the user with `email`, which ends their sessions. For the host's operator only."""
    with transaction.atomic():
        for user in User.objects.filter(email=email):
            Authenticator.objects.filter(user=user).delete()
            SocialAccount.objects.filter(user=user).delete()
            user.set_unusable_password()
            user.provider_signed_in_at = None
            user.save()
            for member in user.members.all():
                record_event("account.reset", subject=member, by=None)
            # Tokens suspended by an expired provider sign-in would otherwise become valid again.
            for token in get_unexpired_tokens().filter(member__user=user):
                revoke_token(token, by=None)
