from dataclasses import replace

import pytest

from catalog.models import Server, Tool
from policies.callers import Caller, Route
from policies.preflight import list_allowed_tools, preflight
from policies.snapshot import get_snapshot

pytestmark = pytest.mark.both_databases

LIST, GET = "helpdesk.list_tickets", "helpdesk.get_ticket"


def test_a_reload_keeps_the_tools_that_did_not_change(acme):
    org = acme.row
    before = get_snapshot(org.pk)
    with org.change_atomically():
        Tool.objects.filter(code=GET).update(description="New")

    after = get_snapshot(org.pk)

    assert after.tools[LIST] is before.tools[LIST]
    assert (after.tools[GET].description, before.tools[GET].description != "New") == ("New", True)


def test_a_tool_follows_its_server_to_a_new_address_and_older_snapshots_do_not(acme):
    org = acme.row
    before = get_snapshot(org.pk).tools[LIST]
    digest, address = before.definition_digest, before.server.address
    with org.change_atomically():
        Server.objects.update(address="http://127.0.0.1:9")

    after = get_snapshot(org.pk).tools[LIST]

    assert (after.server.address, before.server.address) == ("http://127.0.0.1:9", address)
    assert after.definition_digest != digest


def test_a_listing_is_kept_for_a_member_and_never_shared_with_a_different_caller(acme):
    snapshot = get_snapshot(acme.row.pk)
    caller = Caller(acme.row.pk, acme.member("support").pk, Route.MCP, connection="token:1")

    assert list_allowed_tools(snapshot, caller) is list_allowed_tools(snapshot, replace(caller, connection="token:2"))
    assert len(list_allowed_tools(snapshot, caller)) == 4
    assert len(list_allowed_tools(snapshot, replace(caller, member_id=acme.member("member").pk))) == 2
    assert list_allowed_tools(snapshot, replace(caller, declared=frozenset())) == ()


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "LOCALHOST.", "app.localhost", "127.0.0.2", "[::1]", "0.0.0.0"]
)
def test_a_tool_aimed_at_countersign_is_withheld_under_any_name_of_this_machine(acme, site, host):
    org = acme.row
    with org.change_atomically():
        Server.objects.update(address=site.replace("127.0.0.1", host))

    verdict = preflight(get_snapshot(org.pk), Caller(org.pk, acme.member("member").pk, Route.MCP), LIST)

    assert verdict.gate == "withheld"
