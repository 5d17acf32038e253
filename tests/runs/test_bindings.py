import pytest
from django.db import connection
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

from accounts.models import AuditEvent
from harness.servers import serve_asgi
from runs.models import Binding
from tests.runs.support import as_host_operator, execute_run, update_test_agent
from tests.support.provider import KEY, PROVIDERS, script_error, script_text, script_tool_calls


def build_binding_body(provider, kind="openai_compatible", /, **values):
    return {"code": "local", "provider": kind, "address": provider.address(kind), "key": KEY, "model": "m"} | values


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_binding_is_set_up_and_tested(acme, provider, kind):
    host = as_host_operator(acme)
    assert host.post("bindings", json=build_binding_body(provider, kind)).json()["is_default"] is True

    provider.script(script_tool_calls("confirm"), script_error(401, "authentication_error", "Wrong key."))
    passed, failed = host.post("bindings/local/test").json(), host.post("bindings/local/test").json()

    assert (passed["test_passed"], passed["test_detail"]) == (True, "m answered and called a tool.")
    assert (failed["test_passed"], "did not accept the key" in failed["test_detail"]) == (False, True)
    assert host.patch("bindings/local", json={"key": "another"}).json()["tested_at"] is None


def test_the_key_is_encrypted_and_never_shown_again(acme, provider):
    host, pages = as_host_operator(acme), acme.pages("admin")
    form = build_binding_body(provider, code=" Local ", key=f" {KEY}\r\n", max_output_tokens=100)

    refused = pages.post("/models/+/", form | {"model": ""})
    pages.post("/models/+/", form)

    assert Binding.objects.get(code="local").key == KEY
    with connection.cursor() as cursor:
        cursor.execute("SELECT * FROM runs_binding")
        stored = cursor.fetchall()
    rendered = [refused.text, pages.get("/models/local/").text, host.get("bindings").text]
    assert KEY not in str([rendered, stored, list(AuditEvent.objects.values())])


def test_a_key_never_follows_to_a_new_address(acme, provider):
    host = as_host_operator(acme)
    host.post("bindings", json={"code": "local", "provider": "openai", "key": "first-key", "model": "m"})

    moved = host.patch("bindings/local", json={"address": provider.address()})
    assert (moved.status_code, "never follows" in moved.text) == (422, True)
    assert host.patch("bindings/local", json={"provider": "anthropic"}).status_code == 422

    host.patch("bindings/local", json={"provider": "openai_compatible", "address": provider.address()})
    provider.script(script_text("Hello."))
    assert host.post("bindings/local/test").json()["has_key"] is False
    assert "first-key" not in str(provider.requests[0].headers)


def test_only_the_hosts_operator_opens_a_private_address(acme, provider):
    admin = acme.api("admin")
    provider.bind(acme, code="opened", address=provider.address() + "/elsewhere")
    provider.script(script_text("Hello."))

    assert admin.post("bindings", json=build_binding_body(provider, host_approved=True)).status_code == 403
    assert admin.patch("bindings/opened", json={"address": provider.address()}).json()["host_approved"] is False
    assert "only the host's operator can open" in admin.post("bindings/opened/test").json()["test_detail"]
    assert provider.requests == []

    as_host_operator(acme).patch("bindings/opened", json={"host_approved": True})
    assert admin.post("bindings/opened/test").json()["test_passed"] is True


def test_an_agent_gets_the_binding_that_it_names_or_else_the_default(acme, provider):
    host = as_host_operator(acme)
    provider.script(script_text("Hello."))
    host.post("bindings", json=build_binding_body(provider, code="first", model="one"))
    host.post("bindings", json=build_binding_body(provider, code="second", model="two"))
    assert execute_run(acme).model == "one"

    acme.pages("admin").post("/models/second/switch/", {"to": "default"})
    assert execute_run(acme).model == "two"

    update_test_agent(acme, provider_binding="first")
    assert execute_run(acme).model == "one"

    host.patch("bindings/first", json={"active": False})
    assert "first is switched off" in execute_run(acme).reason


def test_prices_are_price_fields_and_removed_on_the_page(acme, provider):
    provider.bind(acme)
    pages, price_fields = acme.pages("admin"), {"priced": "scripted-1", "input": "0.15", "output": "20"}
    assert "Not known" in pages.get("/models/scripted/").text
    assert "greater than or equal to 0" in pages.post("/models/scripted/prices/", price_fields | {"input": "-1"}).text

    priced = pages.post("/models/scripted/prices/", price_fields, follow=True).text
    assert "$0.15" in priced and "$20" in priced

    assert "Not known" in pages.post("/models/scripted/prices/", {"remove": "scripted-1"}, follow=True).text


def test_bad_input_is_refused_and_changes_nothing(acme, globex, provider):
    admin = acme.api("admin")
    for invalid in [
        {"address": "ftp://127.0.0.1"},
        {"address": ""},
        {"address": "http://user:word@127.0.0.1"},
        {"key": "two\nlines"},
        {"model": "a\0"},
        {"model": None},
        {"provider": "other"},
        {"code": "a b"},
        {"prices": {"m": {"input": "NaN", "output": 1}}},
        {"max_output_tokens": 2**40},
        {"colour": "red"},
    ]:
        assert admin.post("bindings", json=build_binding_body(provider, **invalid)).status_code == 422, invalid
    assert not Binding.objects.exists()

    assert [admin.post("bindings", json=build_binding_body(provider)).status_code for _ in range(2)] == [201, 409]
    assert acme.api("operator").get("bindings").status_code == 403
    assert globex.api("admin").get("bindings/local").status_code == 404


@pytest.mark.parametrize("kind", PROVIDERS)
def test_an_address_that_is_not_a_models_fails_its_test(acme, provider, kind):
    for body in ("{}", "[]", "<html>"):
        with serve_asgi(Starlette(routes=[Mount("", Response(body, media_type="application/json"))])) as url:
            Binding.objects.all().delete()
            provider.bind(acme, kind, address=url)
            tested = acme.api("admin").post("bindings/scripted/test").json()
        assert "an answer that cannot be used" in tested["test_detail"]
