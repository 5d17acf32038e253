"""The manual's security samples, run as they are written."""

import re

import jwt
import pytest

from harness.prerequisites import ROOT
from tests.support.files import create_recording_app
from tests.support.mcp_servers import Upstream, build_tool

OUTSIDE_RECIPIENTS = [
    "out@other.org",
    "out@other.org, a@example.com",
    "out@other.org;a@example.com",
    "out@other.org\na@example.com",
    "a@example.com\nout@other.org",
    "out%other.org@example.com",
    "a@exampleXcom",
    "a@example.com.other.org",
]


def test_the_recipient_rule_matches_every_value_with_an_outside_address(acme):
    (condition,) = re.findall(r"(?m)^!args\.to.*", (ROOT / "docs/rules.md").read_text())
    rule = {"name": "Internal mail only", "tool_codes": ["mail.send"], "when": condition, "effect": "deny"}
    with Upstream([build_tool("send")]) as mail:
        acme.apply(**mail.sections("mail", "auto"), rules=[rule])
        for recipient in [*OUTSIDE_RECIPIENTS, "A.b+c@Example.com"]:
            acme.mcp("member").call("mail_send", to=recipient)

    assert [call.arguments["to"] for call in mail.calls] == ["A.b+c@Example.com"]


def test_the_jwt_sample_rejects_the_token_of_another_organization(acme, globex, site):
    (source,) = re.findall(r"(?s)```python\n(import jwt.*?)```", (ROOT / "docs/app-authors.md").read_text())
    sample = {}
    exec(source.replace("http://127.0.0.1:8000", site).replace('"notes"', '"helpdesk"'), sample)
    with create_recording_app() as app:
        for org in (acme, globex):
            org.apply(servers=[org.file["servers"][0] | {"address": app.url}])
            org.mcp("member").call("helpdesk_list_tickets")
    own_header, foreign_header = (request.headers["authorization"] for request in app.requests)

    assert sample["claims"](own_header)["sub"] == "member@example.com"
    with pytest.raises(jwt.InvalidTokenError):
        sample["claims"](foreign_header)
