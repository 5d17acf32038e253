"""Per-member credentials for servers: saving, deleting and refreshing them."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from django.db import transaction
from django.db.models import F, QuerySet
from django.urls import reverse
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, PendingAuthorization, Tokens

from accounts.audit import record_event
from accounts.models import Member, Organization
from catalog.clients.connections import UnauthorizedError, UnreachableError
from catalog.clients.oauth import TOKEN_TIMEOUT_SECONDS, finish_authorization, refresh_tokens, revoke_tokens
from catalog.models import Credential, Server
from core import event_loop
from core.event_loop import run_coroutine, run_shielded
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.leases import acquire_lease, is_lease_active, release_lease
from core.organization_urls import build_organization_url

T = TypeVar("T")

REJECTED_REASON = "the server rejected your credential (HTTP 401)"
REFRESH_LEASE = timedelta(seconds=TOKEN_TIMEOUT_SECONDS * 2 + 5)  # the SDK may try two ways to authenticate


class MissingCredentialError(UserFacingError):
    """The member has no valid credential for the server, so no request was sent."""

    code = "credential_missing"


def get_servers_requiring_credentials(member: Member) -> QuerySet[Server]:
    """Return the active servers of the member's organization that require per-member credentials."""
    return Server.objects.filter(org_id=member.org_id, active=True).exclude(member_auth="")


def get_connected_member_ids(server: Server) -> set[int]:
    """Return the ids of the members who have a valid credential for `server`."""
    credentials = Credential.objects.filter(server=server, failure="").defer("tokens")
    return {credential.member_id for credential in credentials if credential.is_for(server)}


def pair_with_credentials(servers: list[Server], member: Member) -> list[tuple[Server, Credential | None]]:
    credential_by_server = {
        credential.server_id: credential for credential in Credential.objects.filter(member=member).defer("tokens")
    }
    pairs = ((server, credential_by_server.get(server.pk)) for server in servers)
    return [(server, credential if credential and credential.is_for(server) else None) for server, credential in pairs]


def save_pasted_token(server: Server, token: str, *, by: Member) -> None:
    if server.member_auth != Server.MemberAuth.TOKEN:
        raise UserFacingError(f"{server.code} does not take pasted tokens.", code="token_auth_not_supported")
    token = re.sub(r"(?i)^bearer\s+", "", token.strip("\ufeff \t\r\n"))
    if not re.fullmatch(r"[!-~]{1,8000}", token):
        raise UserFacingError(
            "A token must be 1 to 8,000 printable ASCII characters, with no spaces or line breaks.",
            code="invalid_token_format",
        )
    _save_credential(server, {"access_token": token}, by)


def finish_sign_in(server: Server, pending: PendingAuthorization, callback_url: str, *, by: Member) -> None:
    _save_credential(
        server, run_coroutine(finish_authorization(server, pending, callback_url)).model_dump(mode="json"), by
    )


def disconnect_credential(server: Server, *, by: Member) -> None:
    for credential in Credential.objects.filter(server=server, member=by):
        with transaction.atomic():
            record_event("credential.disconnected", subject=credential, by=by)
            credential.delete()
        if credential.kind == Server.MemberAuth.OAUTH:
            run_coroutine(revoke_tokens(server, Tokens.model_validate(credential.tokens)))


def get_credential(server: Server, member_id: int) -> Credential:
    """Return the member's credential, or raise `MissingCredentialError` with the URL for connecting one."""
    credential = Credential.objects.filter(server=server, member_id=member_id).first()
    if credential is None or not credential.is_for(server):
        raise _build_missing_credential_error(server, "you have not connected one")
    if credential.failure:
        raise _build_missing_credential_error(server, "your credential has expired or was revoked")
    return credential


def _build_missing_credential_error(server: Server, reason: str) -> MissingCredentialError:
    link = build_organization_url(Organization.objects.get(pk=server.org_id).slug, reverse("credentials"))
    return MissingCredentialError(
        f"{server.code} needs your own account, and {reason}. Connect it at {link} and try again."
    )


async def call_with_credential(server: Server, member_id: int, operation: Callable[[Credential], Awaitable[T]]) -> T:
    """Call `operation` with the member's credential. On `UnauthorizedError`, refresh it and retry once."""
    credential = await _get_valid_credential(server, member_id)
    with suppress(UnauthorizedError):
        return await operation(credential)
    try:
        return await operation(await _get_valid_credential(server, member_id, rejected=credential))
    except UnauthorizedError as error:
        raise await event_loop.run_in_thread(_build_missing_credential_error, server, REJECTED_REASON) from error


async def _get_valid_credential(server: Server, member_id: int, rejected: Credential | None = None) -> Credential:
    """Return a credential to send now, other than `rejected`, which the server has just refused.

    A refresh token may be single-use, so one caller across all processes takes a lease and the others wait.
    """
    previous = rejected
    while True:
        credential = await event_loop.run_in_thread(get_credential, server, member_id)
        if previous and (previous.pk, previous.version) != (credential.pk, credential.version):
            return credential
        if not credential.tokens.get("refresh_token"):
            if rejected:
                raise await event_loop.run_in_thread(_build_missing_credential_error, server, REJECTED_REASON)
            return credential
        tokens = Tokens.model_validate(credential.tokens)
        if not rejected and not tokens.expires_soon:
            return credential
        if is_lease_active(credential.lease_expires_at):
            await asyncio.sleep(0.05)
        elif previous and previous.lease_expires_at != credential.lease_expires_at:  # the awaited refresh failed
            raise UnreachableError(
                f"{server.code} cannot renew your sign-in at the moment.", code="token_refresh_failed"
            )
        else:
            await run_shielded(_refresh_credential(server, credential, tokens))
        previous = credential


async def _refresh_credential(server: Server, credential: Credential, tokens: Tokens) -> None:
    queryset = Credential.objects.filter(pk=credential.pk, version=credential.version, failure="")
    unclaimed = queryset.filter(lease_expires_at=credential.lease_expires_at)
    if not await event_loop.run_in_thread(acquire_lease, unclaimed, REFRESH_LEASE):
        return
    try:
        new_tokens = (await refresh_tokens(server, tokens)).model_dump(mode="json")
    except AuthorizationRequiredError as error:
        await event_loop.run_in_thread(_expire_credential, queryset, credential, sanitize_text(str(error)))
    except OAuthError as error:
        await event_loop.run_in_thread(release_lease, queryset)
        raise UnreachableError(
            f"{server.code} cannot renew your sign-in at the moment: {error}.", code="token_refresh_failed"
        ) from error
    else:
        await event_loop.run_in_thread(release_lease, queryset, tokens=new_tokens, version=F("version") + 1)


def _expire_credential(queryset: QuerySet[Credential], credential: Credential, reason: str) -> None:
    with transaction.atomic():
        if queryset.update(failure=reason):
            record_event("credential.expired", subject=credential, by=None, reason=reason)


def _save_credential(server: Server, tokens: dict[str, Any], member: Member) -> None:
    with transaction.atomic():
        member.lock_row()  # serializes duplicate submissions
        Credential.objects.filter(server=server, member=member).delete()
        credential = Credential.objects.create(
            org_id=server.org_id,
            member=member,
            server=server,
            address=server.address,
            kind=server.member_auth,
            tokens=tokens,
        )
        record_event("credential.connected", subject=credential, by=member, kind=credential.kind)
