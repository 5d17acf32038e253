"""An approval covers a server's configured headers and variables, except for credentials."""

import hashlib
import json
from importlib import import_module

import pytest
from django.apps import apps

from calls.models import Call
from catalog.models import Server, Tool
from tests.support.dispatch import dispatch_approved_calls
from tests.support.mcp_servers import Upstream, build_tool

HEADERS = {"X-Tenant": "sandbox", "Authorization": "Bearer old"}


def compute_digest(endpoint=None, **server_fields):
    return Tool(server=Server(**server_fields), endpoint=endpoint).definition_digest


@pytest.mark.parametrize(
    ("field", "name", "is_bound"),
    [
        *(("headers", name, True) for name in ("X-Tenant", "X-Project-Key", "X-Auth-Email", "Mcp-Param-Token")),
        *(("headers", name, False) for name in ("Authorization", "X-API-Key", "Private-Token", "Cookie")),
        *(("env", name, True) for name in ("DATABASE_URL", "TENANT")),
        *(("env", name, False) for name in ("GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD")),
    ],
)
def test_only_settings_that_are_not_credentials_change_the_digest(field, name, is_bound):
    digests = {compute_digest(**{field: values}) for values in ({}, {name: "old"}, {name: "new"})}
    assert len(digests) == (3 if is_bound else 1)


def test_the_header_of_an_openapi_security_scheme_is_a_credential():
    endpoint = {"credential": {"in": "header", "name": "X-Shop"}}
    assert compute_digest(endpoint, headers={"x-shop": "old"}) == compute_digest(endpoint, headers={"x-shop": "new"})


def test_header_order_and_name_case_do_not_change_the_digest():
    assert compute_digest(headers={"A": "1", "B": "2"}) == compute_digest(headers={"b": "2", "a": "1"})


@pytest.mark.parametrize("is_legacy_call", [False, True])
@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (HEADERS | {"Authorization": "Bearer new"}, ("succeeded", False, ["sandbox"])),
        (HEADERS | {"X-Tenant": "production"}, ("refused", True, [])),
        ({"Authorization": "Bearer old"}, ("refused", True, [])),
    ],
    ids=["credential rotated", "tenant changed", "tenant removed"],
)
def test_a_header_change_between_approval_and_sending(acme, is_legacy_call, headers, expected):
    with Upstream([build_tool("send")]) as crm:
        acme.apply(**crm.sections("crm", headers=HEADERS))
        call_id = acme.mcp("member").ask("crm_send")
        calls = Call.objects.filter(pk=call_id)
        if is_legacy_call:
            tool = Tool.objects.get(code="crm.send")
            parts = ["send", tool.description, tool.input_schema, None, tool.auth, "write", crm.url, ""]
            calls.update(definition_digest=hashlib.sha256(json.dumps(parts).encode()).hexdigest())
            migration = import_module("catalog.migrations.0009_server_legacy_setting_digests")
            migration.record_setting_digests(apps, None)
        acme.api("reviewer").post(f"approvals/{call_id}/approve").raise_for_status()

        acme.api("admin").patch("servers/crm", json={"headers": headers}).raise_for_status()

        dispatch_approved_calls(calls.get())
    call = calls.get()
    assert (call.state, call.gate == "binding", [request.headers["x-tenant"] for request in crm.calls]) == expected
