"""Bearer authentication for `/mcp`. One query returns the token, its member and the organization's revision."""

from collections.abc import Sequence
from typing import NamedTuple

from django.conf import settings
from django.db import connection
from django.utils import timezone

from accounts.actions.tokens import LAST_USED_PRECISION, get_sign_in_cutoff, hash_token, record_token_use
from core import event_loop
from core.batching import QueryBatcher
from gateway.addresses import is_audience_valid

# `get_usable_tokens()` as raw SQL: it runs for every request, and the ORM takes longer to build it than
# the database to run it. Without an identity provider the database neither plans nor runs the subquery.
TOKEN_LOOKUP_SQL = """
    SELECT t.digest, t.id, t.label, t.issuer_id, m.id, o.id, o.revision, c.audience, c.approves_in_client,
        c.waits_for_decision, c.agents, c.excluded_agents, t.last_used_at > %s
    FROM accounts_token t
    JOIN accounts_member m ON m.id = t.member_id
    JOIN accounts_organization o ON o.id = m.org_id
    LEFT JOIN gateway_connection c ON c.token_id = t.id
    WHERE t.scope = 'mcp' AND t.revoked_at IS NULL AND m.active
    AND (COALESCE(c.secret_expires_at, t.expires_at) > %s) IS NOT FALSE
    AND (NOT %s OR ((SELECT u.provider_signed_in_at FROM accounts_user u WHERE u.id = m.user_id) > %s) IS NOT FALSE)
    AND t.digest IN ({})
"""


class AuthenticatedToken(NamedTuple):
    token_id: int
    label: str
    issuer_id: int | None  # the member who issued a service account's token
    member_id: int
    org_id: int
    revision: int
    audience: str | None  # None for a non-OAuth token, which is valid at every MCP URL
    approves_in_client: bool | None
    waits_for_decision: bool | None
    agents_json: str | None
    excluded_agents_json: str | None
    is_use_recorded: bool | None


def _fetch_tokens(digests: list[str]) -> Sequence[AuthenticatedToken | None]:
    unique_digests, now = list(set(digests)), timezone.now()
    adapt_datetime = connection.ops.adapt_datetimefield_value
    values = [
        adapt_datetime(now - LAST_USED_PRECISION),
        adapt_datetime(now),
        bool(settings.OIDC_ISSUER),
        adapt_datetime(get_sign_in_cutoff()),
    ]
    with connection.cursor() as cursor:
        cursor.execute(TOKEN_LOOKUP_SQL.format(", ".join(["%s"] * len(unique_digests))), [*values, *unique_digests])
        tokens = {row[0]: AuthenticatedToken(*row[1:]) for row in cursor.fetchall()}
    return [tokens.get(digest) for digest in digests]


_fetch_token = QueryBatcher(_fetch_tokens)


async def authenticate_bearer(authorization: str, agent_code: str | None) -> AuthenticatedToken | None:
    """Return the token in the `authorization` header if it is valid for `agent_code` (None means `/mcp`)."""
    scheme, _, secret = authorization.partition(" ")
    token = await _fetch_token(hash_token(secret.strip())) if scheme.lower() == "bearer" else None
    if token is None or (token.audience and not is_audience_valid(token.audience, agent_code)):
        return None
    if not token.is_use_recorded:
        await event_loop.run_in_thread(record_token_use, [token.token_id])
    return token
