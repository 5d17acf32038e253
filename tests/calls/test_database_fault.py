"""A database that stops answering means 503, and never a yes."""

import httpx2
import pytest
from django.db import OperationalError
from django.db.backends.utils import CursorWrapper

from tests.support.catalogs import enable_auto_commit

pytestmark = pytest.mark.both_databases

REPLY = {"name": "helpdesk_reply_to_ticket", "arguments": {"ticket_id": 1, "body": "Hello"}}


@pytest.fixture
def fail_on(monkeypatch):
    """Make every statement that holds some text fail, in every thread."""
    execute = CursorWrapper._execute

    def start(text):
        def failing(cursor, sql, *args):
            if text in sql:
                raise OperationalError("server closed the connection unexpectedly")
            return execute(cursor, sql, *args)

        monkeypatch.setattr(CursorWrapper, "_execute", failing)

    yield start
    monkeypatch.undo()


@pytest.mark.parametrize(
    "table", ["accounts_token", "catalog_orggrant", "calls_call"], ids=["the token", "the facts", "the ledger"]
)
def test_mcp_answers_503_and_sends_nothing(acme, site, helpdesk, fail_on, table):
    enable_auto_commit(acme)
    headers = {
        "Authorization": f"Bearer {acme.token('support', 'mcp')}",
        "Accept": "application/json, text/event-stream",
    }
    with acme.row.change_atomically():
        pass
    fail_on(table)

    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": REPLY}
    response = httpx2.post(f"{site}/mcp", json=request, headers=headers, trust_env=False, timeout=60)

    assert response.status_code == 503
    assert helpdesk.tickets[0].replies == []


@pytest.mark.parametrize("table", ["accounts_token", "catalog_orggrant"], ids=["the token", "the facts"])
def test_the_api_answers_503(acme, fail_on, table):
    api = acme.api("support")
    with acme.row.change_atomically():
        pass
    fail_on(table)

    response = api.post("why", json={"tool": "helpdesk.list_tickets"})

    assert (response.status_code, response.json()["error"]["code"]) == (503, "service_unavailable")
