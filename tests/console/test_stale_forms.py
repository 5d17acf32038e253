"""A form that is submitted after another member changed the same object."""

from functools import partial
from html.parser import HTMLParser

import pytest

from harness.concurrency import run_concurrently
from policies.models import Rule
from tests.schedules.test_scheduler import BRIEFING

RULE = {"name": "Long", "tool_codes": ["helpdesk.reply*"], "when": "size(args.body) > 9", "effect": "hold"}
LIST, GET = "helpdesk.list_tickets", "helpdesk.get_ticket"


class Sent(HTMLParser):
    """Collects the values that a browser would submit for the form with a `seen` field."""

    def __init__(self, html):
        super().__init__()
        self.values, self.name, self.in_text = {}, "", False
        self.feed(next(part for part in html.split("<form") if 'name="seen"' in part).partition("</form>")[0])

    def handle_starttag(self, tag, attrs):
        attrs, self.in_text = dict(attrs), tag == "textarea"
        if tag in ("select", "textarea", "input"):
            self.name = attrs.get("name", "")
        ticked = attrs.get("type") in ("checkbox", "radio")
        if (tag == "input" and (not ticked or "checked" in attrs)) or "selected" in attrs:
            self.values.setdefault(self.name, []).append(attrs.get("value", "on" * ticked))

    def handle_data(self, data):
        if self.in_text:
            self.values[self.name], self.in_text = [data.strip()], False


@pytest.mark.parametrize(
    ("page", "field", "theirs", "mine"),
    [
        ("/rules/{rule}/", "quorum", "2", "3"),
        ("/agents/helpdesk.assistant/", "allowed", LIST, GET),
        ("/agents/helpdesk.assistant/own/", "allowed", LIST, GET),
        ("/agents/helpdesk.assistant/edit/", "name", "Theirs", "Mine"),
        ("/standing-agents/briefing/edit/", "description", "Theirs", "Mine"),
        ("/standing-agents/briefing/schedule/", "schedule", "1 1 * * *", "2 2 * * *"),
        ("/servers/helpdesk/edit/", "timeout_seconds", "11", "12"),
        ("/settings/", "expires_after", "5h", "6h"),
        ("/models/{binding}/", "model", "theirs", "mine"),
    ],
)
def test_the_later_save_is_refused_once_and_keeps_what_was_typed(acme, provider, page, field, theirs, mine):
    acme.apply(standing_agents=[BRIEFING], rules=[RULE])
    acme.api("admin").put("members/admin@example.com/roles/operator").raise_for_status()
    page = page.format(rule=acme.api("admin").get("rules").json()["items"][0]["id"], binding=provider.bind(acme))
    admin = acme.pages("admin")
    opened = Sent(admin.get(page).text).values | {"save": ""}

    for _double_click in range(2):
        assert admin.post(page, opened | {field: theirs}).status_code == 302
    refused = admin.post(page, opened | {field: mine})

    assert f"is now “{theirs}”" in refused.text
    assert Sent(admin.get(page).text).values[field] == [theirs]
    assert admin.post(page, Sent(refused.text).values | {"save": ""}).status_code == 302
    assert Sent(admin.get(page).text).values[field] == [mine]


def test_a_page_from_before_an_agent_was_disabled_does_not_enable_it_again(acme):
    admin, page = acme.pages("admin"), "/agents/helpdesk.assistant/"
    opened = Sent(admin.get(page).text).values
    acme.api("admin").delete("agents/helpdesk.assistant/grant").raise_for_status()

    searched = Sent(admin.post(page, opened | {"q": "reply"}).text).values

    assert "changed after you opened it" in admin.post(page, searched | {"save": ""}).text
    assert not acme.api("admin").get("agents/helpdesk.assistant").json()["enabled"]


def test_of_saves_that_arrive_together_one_goes_through(acme):
    acme.apply(rules=[RULE])
    page, tabs = Rule.objects.get().get_absolute_url(), [acme.pages("admin") for _ in range(4)]
    opened = Sent(tabs[0].get(page).text).values | {"save": ""}

    answers = run_concurrently(*(partial(tab.post, page, opened | {"quorum": 2 + n}) for n, tab in enumerate(tabs)))

    assert [2 + n for n, answer in enumerate(answers) if answer.status_code == 302] == [Rule.objects.get().quorum]
