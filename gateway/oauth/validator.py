"""Links django-oauth-toolkit's codes and tokens to a member's `Connection`."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from oauth2_provider.models import RefreshToken, refresh_token_expire_timedelta
from oauth2_provider.oauth2_validators import OAuth2Validator
from oauthlib.oauth2 import InvalidGrantError

from accounts.actions.tokens import create_token, get_usable_tokens, hash_token, revoke_token
from accounts.audit import record_event, update_and_record
from accounts.models import Member, Token, TokenScope
from core.exceptions import UserFacingError
from gateway.addresses import parse_audience
from gateway.models import Connection

# Two processes of one client can refresh concurrently. Reuse within this period is refused; later reuse revokes the
# connection.
REFRESH_GRACE_PERIOD = timedelta(seconds=30)


class ConnectionValidator(OAuth2Validator):  # type: ignore[misc]
    def validate_refresh_token(self, refresh_token: str, client: Any, request: Any, *args: Any) -> bool:
        stored_token = RefreshToken.objects.filter(token_checksum=hash_token(refresh_token), application=client).first()
        if stored_token is None or (
            stored_token.revoked and timezone.now() - stored_token.revoked < REFRESH_GRACE_PERIOD
        ):
            return False
        if stored_token.revoked:
            _revoke_connection(stored_token, "connection.refresh_token_reused")
        return bool(super().validate_refresh_token(refresh_token, client, request, *args))

    def save_bearer_token(self, token: dict[str, Any], request: Any, *args: Any) -> None:
        if request.resource:
            request.resource = parse_audience(request.resource) or request.resource
        with transaction.atomic():
            is_refresh = request.grant_type == "refresh_token"
            connection = _lock_connection(request) if is_refresh else _create_connection(request)
            super().save_bearer_token(token, request, *args)
            if not is_refresh:
                super().invalidate_authorization_code(request.client_id, request.code, request)
            refresh_token = RefreshToken.objects.get(token_checksum=hash_token(token["refresh_token"]))
            connection.family, connection.audience = refresh_token.token_family, refresh_token.resource[0]
            connection.secret_expires_at = refresh_token.access_token.expires
            connection.save(update_fields=["family", "audience", "secret_expires_at"])
            Token.objects.filter(pk=connection.pk).update(
                digest=hash_token(token["access_token"]),
                expires_at=timezone.now() + refresh_token_expire_timedelta(),
            )

    def invalidate_authorization_code(self, *args: Any) -> None:
        """Do nothing: `save_bearer_token` invalidates the code atomically, so that it creates only one connection."""

    def revoke_token(self, token: str, token_type_hint: str, request: Any, *args: Any) -> None:
        digest = hash_token(token)
        matches_digest = Q(token_checksum=digest) | Q(access_token__token_checksum=digest)
        for refresh_token in RefreshToken.objects.filter(matches_digest, application=request.client):
            _revoke_connection(refresh_token, "connection.signed_out")
        super().revoke_token(token, token_type_hint, request, *args)


def _create_connection(request: Any) -> Connection:
    """Create the connection from the consent choices, which are stored in the authorization code's claims."""
    consent = request.claims
    member = Member.objects.get(pk=consent["member"])
    member.route = "console"
    try:
        token, _ = create_token(member, TokenScope.MCP, label=consent["name"], by=member, oauth=True)
    except UserFacingError as error:
        raise InvalidGrantError("The member is suspended or has been removed.", request=request) from error
    connection = Connection.objects.create(token=token, client=request.client, returns_to=consent["returns_to"])
    # A code issued by release 0.1.0 has no "agents" claim.
    choices = {"agents": consent.get("agents"), "approves_in_client": consent["approves_in_client"]}
    update_and_record("connection.changed", connection, by=member, **choices)
    return connection


def _lock_connection(request: Any) -> Connection:
    stored_token = request.refresh_token_instance
    connection = Connection.objects.select_for_update().filter(family=stored_token.token_family).first()
    stored_token.refresh_from_db()  # another request may have used it while this one waited for the lock
    if connection is None or stored_token.revoked or not get_usable_tokens().filter(pk=connection.pk).exists():
        raise InvalidGrantError("This connection has ended. Sign in again.", request=request)
    return connection


def _revoke_connection(refresh_token: RefreshToken, audit_action: str) -> None:
    with transaction.atomic():
        for token in Token.objects.filter(connection__family=refresh_token.token_family, revoked_at=None):
            record_event(audit_action, subject=token, by=None)
            revoke_token(token, by=None)
