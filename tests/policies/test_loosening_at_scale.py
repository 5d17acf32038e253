"""The comparison of verdicts does work in proportion to the distinct kinds of call, not to tools times members."""

from unittest.mock import Mock

import pytest
from django.urls import reverse

from accounts.models import Member
from catalog.models import Agent, OrgGrant, UserGrant
from harness.confirmation import create_unconfirming_client
from policies import loosening, requirements
from policies.loosening import UNCHECKED_REASON
from policies.models import Rule
from tests.support.catalogs import add_tools

SERVER_COUNT, TOOLS_PER_SERVER, MEMBER_COUNT = 20, 500, 500


@pytest.fixture
def comparison_spy(monkeypatch):
    spy = Mock(wraps=requirements.explain_loosening)
    monkeypatch.setattr(requirements, "explain_loosening", spy)
    return spy


def test_ten_thousand_tools_and_many_members_take_few_comparisons(acme, comparison_spy):
    org = acme.row
    for index in range(SERVER_COUNT):
        add_tools(org, f"s{index}", {f"t{number}": {} for number in range(TOOLS_PER_SERVER)})
    with org.change_atomically():
        guard, runner = (
            Agent.objects.create(org=org, code=code, commit_mode=mode, tool_codes=["s*"], expose_to_mcp=True)
            for code, mode in (("guard", "hitl"), ("runner", "auto"))
        )
        OrgGrant.objects.bulk_create(
            OrgGrant(org=org, agent=each, allowed_tool_codes=["*"]) for each in (guard, runner)
        )
        members = Member.objects.bulk_create(Member(org=org, name=f"m{index}") for index in range(MEMBER_COUNT))
        UserGrant.objects.bulk_create(
            UserGrant(org=org, member=member, agent=agent, allowed_tool_codes=patterns)
            for index, member in enumerate(members)
            for agent, patterns in ((guard, [f"s0.t{index}", "s1.*"]), (runner, None))
        )
        when = 'tool.code == "s0.t0" && member.name == "m0"'
        Rule.objects.create(org=org, name="One pair", tool_codes=["*"], when=when, effect="deny")

    response = create_unconfirming_client(acme, "admin").delete("agents/guard/grant")

    [loosened] = response.json()["error"]["loosened"]
    assert (len(loosened["tools"]), len(loosened["members"])) == (2 * TOOLS_PER_SERVER - 1, MEMBER_COUNT)
    assert "s0.t0" not in loosened["tools"]
    assert comparison_spy.call_count < 200


def test_calls_past_the_comparison_limit_are_named_as_unchecked(acme, monkeypatch):
    monkeypatch.setattr(loosening, "MAX_COMPARISONS", 0)

    response = create_unconfirming_client(acme, "admin").patch(
        "tools/helpdesk.get_ticket", json={"side_effects": "write"}
    )

    [loosened] = response.json()["error"]["loosened"]
    assert (loosened["tools"], loosened["reason"]) == (["helpdesk.get_ticket"], UNCHECKED_REASON)


def test_the_stop_switch_runs_no_comparison(acme, monkeypatch):
    monkeypatch.setattr(loosening, "find_loosenings", spy := Mock(return_value=[]))

    acme.pages("admin").post(reverse("stop"))

    assert (acme.row.writes_stopped, spy.call_count) == (True, 0)
