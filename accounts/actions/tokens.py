"""Bearer tokens."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from accounts.audit import record_event
from accounts.models import Member, Token, TokenScope, User
from core.exceptions import ForbiddenError, UserFacingError
from core.fields import sanitize_text

LAST_USED_PRECISION = timedelta(minutes=1)


def hash_token(secret: str) -> str:
    # A token is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def create_token(
    member: Member,
    scope: TokenScope,
    *,
    label: str,
    by: Member | None,
    expires_at: datetime | None = None,
    oauth: bool = False,
) -> tuple[Token, str]:
    """Create a token and return it with its secret, which cannot be retrieved later."""
    secret = f"cs_{scope}_{secrets.token_urlsafe(32)}"
    with transaction.atomic():
        # The row lock prevents a race with a suspension that is revoking the member's tokens.
        if not Member.objects.select_for_update(no_key=True).filter(pk=member.pk, active=True).first():
            raise UserFacingError(
                f"{member} is not active, so no token was issued. Reinstate them first.", code="member_inactive"
            )
        token = Token.objects.create(
            member=member,
            issuer=by.author if by and member.is_service_account and not by.author.is_service_account else None,
            scope=scope,
            label=sanitize_text(label.strip(), 100),
            digest=hash_token(secret),
            expires_at=expires_at,
            oauth=oauth,
        )
        record_event("token.issued", subject=token, by=by)
    return token, secret


def issue_token(member: Member, scope: TokenScope, *, label: str, by: Member | None) -> str:
    """Create a token without an expiry time, and return its secret."""
    return create_token(member, scope, label=label, by=by)[1]


def revoke_token(token: Token, *, by: Member | None) -> None:
    with transaction.atomic():
        if Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=timezone.now()):
            record_event("token.revoked", subject=token, by=by)


def get_unexpired_tokens() -> QuerySet[Token]:
    """Return the tokens that are neither revoked nor expired."""
    return Token.objects.filter(revoked_at=None).exclude(expires_at__lte=timezone.now())


def get_tokens_known_to(member: Member) -> QuerySet[Token]:
    """Return the tokens of `member`, and the service account tokens that `member` issued."""
    return get_unexpired_tokens().filter(Q(member=member) | Q(issuer=member)).select_related("member")


def get_usable_tokens() -> QuerySet[Token]:
    return (
        get_unexpired_tokens()
        .filter(member__active=True)
        .exclude(member__user__provider_signed_in_at__lte=get_sign_in_cutoff())
    )


def find_token(secret: str, scope: TokenScope) -> Token | None:
    return (
        get_usable_tokens()
        .select_related("member__org", "issuer")
        .filter(scope=scope, digest=hash_token(secret))
        .first()
    )


def get_sign_in_cutoff() -> datetime:
    """Return the time before which an identity provider sign-in has expired, along with its sessions and tokens."""
    return timezone.now() - settings.OIDC_MAX_AGE if settings.OIDC_ISSUER else datetime.fromtimestamp(0, UTC)


def is_sign_in_expired(user: User) -> bool:
    return user.provider_signed_in_at is not None and user.provider_signed_in_at <= get_sign_in_cutoff()


def get_members_with_expired_sign_in() -> QuerySet[Member]:
    if not settings.OIDC_ISSUER:
        return Member.objects.none()
    return Member.objects.filter(user__provider_signed_in_at__lte=get_sign_in_cutoff())


def record_token_use(token_ids: Collection[int]) -> None:
    """Set `last_used_at` of `token_ids`. Each row is written at most once per `LAST_USED_PRECISION`."""
    now = timezone.now()
    Token.objects.filter(pk__in=token_ids).exclude(last_used_at__gte=now - LAST_USED_PRECISION).update(last_used_at=now)


def get_manageable_tokens(member: Member) -> QuerySet[Token]:
    """Return the tokens that `member` can list and revoke: their own or, for an admin, the organization's."""
    condition = Q(member__org_id=member.org_id) if member.has_role("admin") else Q(member=member)
    return get_unexpired_tokens().filter(condition).select_related("member")


def request_token(
    member: Member,
    scope: TokenScope,
    *,
    label: str,
    days: int | None,
    by: Member,
    max_expires_at: datetime | None = None,
) -> tuple[Token, str]:
    """Create a token for `member` if `by` is permitted to.

    `max_expires_at` is the expiry time of the requesting token, which must not be able to extend its own lifetime.
    """
    if member != by and not (member.is_service_account and by.has_role("admin")):
        raise ForbiddenError(f"A token acts as {member}, so only they can issue one.", code="token_owner_required")
    expiry_times = [
        expiry_time
        for expiry_time in (timezone.now() + timedelta(days) if days else None, max_expires_at)
        if expiry_time
    ]
    return create_token(member, scope, label=label, by=by, expires_at=min(expiry_times, default=None))
