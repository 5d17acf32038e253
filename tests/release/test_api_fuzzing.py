"""Schemathesis against the API. It pins another jsonschema-rs than ours, so it has an environment of its own."""

import os

import httpcore2
import pytest

from accounts.actions import tokens
from accounts.models import Member
from runs.models import Run
from tests.release.conftest import create_virtualenv, run_checked
from tests.schedules.test_scheduler import BRIEFING

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
CODES = {
    "agents": "helpdesk.assistant",
    "servers": "helpdesk",
    "standing-agents": "briefing",
    "tools": "helpdesk.reply_to_ticket",
}


@pytest.mark.timeout(1800)
def test_no_request_gets_a_500_or_an_undocumented_answer(acme, tmp_path, monkeypatch):
    member_with_all_roles = {"email": "all@example.com", "roles": ["admin", "reviewer", "operator", "auditor"]}
    acme.apply(members=[*acme.file["members"], member_with_all_roles], standing_agents=[BRIEFING])
    call_id = acme.mcp("support").ask("helpdesk_reply_to_ticket", ticket_id=1, body="Hello")
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.call_id" = "{call_id}"\n"path.run_id" = "{Run.objects.get().pk}"\n'
        + "".join(
            f'[[operations]]\ninclude-path-regex = "^/api/v1/{kind}/"\nparameters = {{ "path.code" = "{code}" }}\n'
            for kind, code in CODES.items()
        )
    )
    fuzzer, find_token = acme.member("all"), tokens.find_token

    def find_restored(secret, scope):
        """Restore the fuzzer's token and roles, which its own requests revoke, before each authentication."""
        Member.objects.filter(pk=fuzzer.pk).update(active=True)
        fuzzer.roles.update(active=True)
        fuzzer.tokens.update(revoked_at=None)
        return find_token(secret, scope)

    monkeypatch.setattr(tokens, "find_token", find_restored)
    bin_directory = create_virtualenv(tmp_path / "venv", "schemathesis>=4.32,<5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("core.http_client._GuardedBackend.connect_tcp", refuse_connection)

    report = run_checked(
        *(bin_directory / "schemathesis", "run", f"{acme.site}/api/v1/openapi.json", "--checks", CHECKS),
        *("--header", f"Authorization: Bearer {acme.token('all', 'api')}", "--phases", "coverage,fuzzing"),
        *("--max-examples", os.environ.get("EXAMPLES", 15), "--seed", 1, "--continue-on-failure"),
    )

    print(report)
    assert "401 Unauthorized (" not in report, "the fuzzer lost its access, so later routes were not tested"


async def refuse_connection(*args, **options):
    raise httpcore2.ConnectError("Generated addresses must reach nothing, so this test has no outbound connections.")
