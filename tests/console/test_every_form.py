"""Every form, found by crawling the pages, has one effect when it is submitted twice."""

import inspect
import re
from collections import deque
from copy import deepcopy
from urllib.parse import urlsplit

import pytest
from django.core.cache import cache
from django.db import connection, transaction
from django.test import Client
from django.urls import URLResolver, get_resolver, resolve, reverse
from django.utils import timezone

from accounts.actions.organizations import get_first_account_url
from accounts.models import User
from approvals.models import Decision
from calls.models import Call
from catalog.models import Server
from core.organization_urls import remove_organization_prefix
from harness.organization import MANIFEST
from policies.models import AutoApproval
from runs.engine import advance_run
from tests.catalog.test_profiles import build_sql_tools
from tests.console.test_every_page import find_parameterless_pages
from tests.support.html_forms import parse_page
from tests.support.mcp_servers import Upstream
from tests.support.people import (
    PASSWORD,
    add_second_factor,
    generate_totp_code,
    mailbox,  # noqa: F401
    set_password,
    sign_in,
)
from tests.support.provider import script_text
from tests.support.showcase import Showcase
from tests.support.slack import APP_TOKEN, BOT_TOKEN
from tests.support.slack_fixtures import request_link_path
from tests.support.snapshot import Snapshot

# Scripts post to these. `describe_steps` and `queue_changes` only read, and `decide` has a test of its own below.
NOT_FORMS = {"describe_steps", "queue_changes", "decide"}


def get_url_name(url):
    return resolve(remove_organization_prefix(urlsplit(url).path)).url_name


def find_post_routes(resolver=None):
    """The names of the URL patterns whose view handles a POST and checks its CSRF token."""
    names = set()
    for pattern in (resolver or get_resolver()).url_patterns:
        if isinstance(pattern, URLResolver):
            names |= set() if pattern.namespace == "api" else find_post_routes(pattern)
            continue
        if getattr(pattern.callback, "csrf_exempt", False):
            continue
        view = inspect.unwrap(pattern.callback)
        view_class = getattr(pattern.callback, "view_class", None)
        if hasattr(view_class, "post") or (not view_class and "POST" in inspect.getsource(view)):
            names.add(pattern.name)
    return names


class FormCrawler:
    """Submits each form twice from the state in which its page was rendered, then crawls the pages that follow."""

    def __init__(self, tables, receivers, get_inputs):
        self.tables, self.receivers, self.get_inputs = tables, receivers, get_inputs
        self.visited, self.submitted, self.effective, self.repeated = set(), set(), set(), []

    def read_state(self):
        rows = Snapshot(table for table in self.tables if table != "console_submission").rows
        return {table: sorted(map(repr, values)) for table, values in rows.items()} | {
            "sent": [*map(len, self.receivers)]
        }

    def restore(self, snapshot):
        with transaction.atomic(), connection.cursor() as cursor:
            for table in self.tables:
                cursor.execute(f'DELETE FROM "{table}"')
            snapshot.restore()

    def crawl(self, client, paths):
        """Leaves the database and the cookies of `client` as they were."""
        pending = deque(self.collect_forms(client, [client.get(path, follow=True) for path in paths]))
        initial = Snapshot(self.tables), deepcopy(client.cookies)
        while pending:
            form, snapshot, cookies = pending.popleft()
            self.restore(snapshot)
            client.cookies = deepcopy(cookies)
            response = self.submit_twice(client, form)
            if response.get("Location", "").startswith("/"):
                response = client.get(response["Location"], follow=True)
            pending += self.collect_forms(client, [response, client.get(form.page_url, follow=True)])
        self.restore(initial[0])
        client.cookies = initial[1]

    def collect_forms(self, client, responses):
        forms = []
        for response in responses:
            page = parse_page(response)
            for form in page.htmx_forms:
                self.check_preview(client, form)
            for form in page.forms:
                # A label ends with the name of its row, and one row is enough.
                key = (get_url_name(form.action), form.button.partition(" ")[0], frozenset(form.values))
                if key not in self.visited:
                    self.visited.add(key)
                    forms.append(form.fill(**self.get_inputs(key[0], response)))
        snapshot = forms and Snapshot(self.tables)
        return [(form, snapshot, deepcopy(client.cookies)) for form in forms]

    def check_preview(self, client, form):
        """An htmx request is not deduplicated, so it must have no effect."""
        name = get_url_name(form.action)
        if (key := (name, "htmx", frozenset(form.values))) not in self.visited:
            self.visited.add(key)
            before = self.read_state()
            form.submit(client, headers={"HX-Request": "true"})
            if self.read_state() != before:
                self.repeated.append(f"{name}: an htmx request had an effect")

    def submit_twice(self, client, form):
        name, before = get_url_name(form.action), self.read_state()
        first = form.submit(client)
        after_first = self.read_state()
        second = form.submit(client)
        if self.read_state() != after_first:
            self.repeated.append(f"{name} ({form.button}): the second submission had an effect")
        elif first.status_code < 400 and summarize_response(second) != summarize_response(first):
            self.repeated.append(f"{name} ({form.button}): the second submission got another response")
        self.submitted.add(name)
        if after_first != before:
            self.effective.add(name)
        return second


def summarize_response(response):
    return response.status_code, response.get("Location"), response.content, response.cookies.output()


@pytest.mark.timeout(600)
def test_every_form_submitted_twice_has_one_effect(acme, provider, mailbox, schema, settings, slack):  # noqa: F811
    with Upstream() as crm:
        settings.MAIL_IS_SET = False  # otherwise an invitation's link is only mailed
        things = Showcase(acme, crm, provider, str).fill()
        settings.MAIL_IS_SET = True
        set_password("admin")
        crm.tools += build_sql_tools()  # so that the next server is offered a profile
        acme.apply(servers=[*acme.file["servers"], {"code": "wiki", "url": crm.url}])
        things |= {"without-agent": reverse("server", args=["wiki"])}
        refund = acme.mcp("admin").ask("helpdesk_refund_order", ticket_id=2, amount=5)
        Call.objects.filter(pk=refund).update(state="expired", expires_at=None, finished_at=timezone.now())
        to_address = acme.mcp("admin").ask("crm_add_note", note="ann@example.org")  # so that a destination is known
        acme.api("reviewer").post(f"approvals/{to_address}/approve").raise_for_status()
        acme.apply(tools=[*acme.file.get("tools", []), {"code": "crm.add_note", "editable": ["note"]}])
        own = acme.mcp("admin").ask("crm_add_note", note="Held")
        Server.objects.filter(code="calendar").update(health="down", health_since=timezone.now(), host_approved=False)
        things |= {"expired": reverse("call", args=[refund]), "own": reverse("call", args=[own])}
        things |= {"down": reverse("server", args=["calendar"]), "edit": reverse("edit_call", args=[own])}
        acme.api("admin").post("slack", json={"bot_token": BOT_TOKEN, "app_token": APP_TOKEN}).raise_for_status()
        things |= {"slack-link": request_link_path(acme, slack, "admin")}
        with acme.row.change_atomically():
            AutoApproval.objects.update(confirmed_definitions={})
        provider.script(script_text("Hello."))
        chat = acme.api("admin").post("threads", json={"agent": "crm.assistant", "text": "Hello"}).json()
        advance_run(chat["id"])
        paths = [reverse("thread", args=[chat["thread_id"]])]  # first, since the showcase's thread is still busy
        recovery_codes = []

        def get_inputs(name, page):
            """Valid input for the forms that their initial values do not satisfy."""
            if name == "mfa_activate_totp":
                return {"code": generate_totp_code(re.search(r'id="key">(\w+)', page.text)[1])}
            if name in ("mfa_authenticate", "mfa_reauthenticate"):
                return {"code": recovery_codes[-1:]}
            new_token = {"label": "Laptop"}
            return {
                "account_login": {"login": "admin@example.com", "password": PASSWORD},
                "account_reauthenticate": {"password": PASSWORD},
                "account_change_password": {"oldpassword": PASSWORD, "password1": f"new {PASSWORD}"},
                "account_reset_password": {"email": "admin@example.com"},
                "account_reset_password_from_key": {"password1": f"new {PASSWORD}"},
                "first_account": {"email": "first@example.com", "password": PASSWORD},
                "invitation": {"password": PASSWORD},
                "invite": {"email": "invited@example.com"},
                "account": new_token,
                "connect": new_token,
                "member": new_token | {"name": "auditor", "role": "auditor"},
                "new_service_account": {"name": "robot"},
                "new_organization": {"name": "Initech", "slug": "initech"},
                "org_settings": {"name": "Renamed"},
                "advance_approvals": {"member": "support@example.com", "tool": "crm.add_note"},
                "edit_call": {"argument_0": "Corrected"},
                "new_rule": {"name": "All", "tool_codes": "crm.*"},
                "tool_metadata": {"summary": "Add {note}"},
                "new_policy": {"name": "Notes", "tool_codes": "crm.add_note"},
                "policy": {"name": "Renamed"},
                "rule": {"name": "Renamed"},
                "new_agent": {"code": "helper", "name": "Helper", "tool_codes": "crm.*"},
                "edit_agent": {"name": "Renamed"},
                "new_server": {"code": "second", "address": crm.url},
                "edit_server": {"timeout_seconds": "11"},
                "connect_credential": {"token": "pasted"},
                "add_permission_roles": {"roles": "auditor"},
                "override_tools": {"tools": "crm.add_note", "side_effects": "destructive"},
                "publish": {"text": MANIFEST.read_text()},
                "new_channel": {"name": "siem", "url": crm.url},
                "channel": {"events": []},
                "slack_app": {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN},
                "notification_preferences": {"frequency": "digest"},
                "new_binding": {"code": "other", "model": "other", "provider": "openai_compatible"}
                | {"address": provider.address(), "host_approved": "on"},
                "binding": {"model": "other"},
                "binding_price": {"model": "other", "input": "1", "output": "2"},
                "chat": {"text": "Hello"},
                "thread": {"text": "Hello"},
                "reschedule": {"schedule": "1 1 * * *"},
                "new_external_schedule": {"code": "cleanup"},
                "edit_external_schedule": {"name": "Renamed"},
                "edit_standing_agent": {"name": "Renamed"},
                "draft_standing_agent": {"sentence": "Count the tickets at 8:30"},
                "new_standing_agent": {"code": "counter", "name": "Counter", "agent": "helpdesk.assistant"}
                | {"required_tools": "helpdesk.list_tickets", "steps": "- tool: helpdesk.list_tickets"},
            }.get(name, {})

        crawler, visitor = (
            FormCrawler(schema, [mailbox, provider.requests, slack.messages], get_inputs),
            Client(enforce_csrf_checks=True),
        )
        Client().post(reverse("account_reset_password"), {"email": "admin@example.com"})
        public_paths = [things.pop("invitation"), urlsplit(mailbox.link()).path]
        cache.clear()  # the throttle on password resets
        crawler.crawl(visitor, [*public_paths, reverse("account_login"), reverse("account_reset_password")])

        admin = sign_in("admin")
        paths += [
            reverse("mfa_activate_totp"),
            *things.values(),
            *find_parameterless_pages(acme.pages("admin")).values(),
        ]
        admin.handler.enforce_csrf_checks = True
        crawler.crawl(admin, paths)

        recovery_codes += add_second_factor(admin := sign_in("admin"))
        names = ["mfa_deactivate_totp", "mfa_generate_recovery_codes", "mfa_reauthenticate"]
        crawler.crawl(admin, map(reverse, names))
        crawler.crawl(sign_in("admin"), [reverse("mfa_authenticate")])
        User.objects.update(is_superuser=False)
        crawler.crawl(visitor, [urlsplit(get_first_account_url()).path])

    assert not crawler.repeated, "\n".join(crawler.repeated)
    # For a new form to pass, link its page from a crawled one and give it valid input in `get_inputs`.
    assert sorted(find_post_routes() - crawler.effective) == sorted(NOT_FORMS)


def test_queue_decision_sent_twice_counts_once_towards_a_quorum(acme):
    acme.apply(rules=[{"name": "Two", "tool_codes": ["helpdesk.refund_order"], "effect": "hold", "quorum": 2}])
    call_id, client = acme.mcp("support").ask("helpdesk_refund_order", ticket_id=1, amount=5), acme.pages("reviewer")

    for _ in range(2):
        client.post(reverse("decide"), {"verdict": "approve", "ids": call_id})

    assert (Decision.objects.count(), Call.objects.get().state) == (1, "held")
