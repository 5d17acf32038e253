"""Profiles against the real servers that they describe, and accepting them in the console, files and REST."""

import json
import os
import subprocess
from pathlib import Path

import psycopg
import pytest
from playwright.sync_api import expect

from calls.models import Call
from catalog.models import Tool
from catalog.profiles import index_by_name, load_profiles, recognize_profile
from harness.prerequisites import require_program, require_real_data
from harness.services import Postgres
from policies.definitions import AutoApprovalDefinition
from provisioning.apply import apply_file
from provisioning.export import export_organization
from tests.conftest import DEVICES
from tests.support.dispatch import dispatch_approved_calls
from tests.support.errors import get_error_reason, raises_error
from tests.support.mcp_servers import Upstream, build_sections, build_tool, make_host_operator
from tests.support.tour import SCREENSHOTS

RATES = "".join(f"rate_{number} = 0.02  # region {number}\n" for number in range(500))
NEW_RATES = RATES.replace("rate_250 = 0.02", "rate_250 = 0.20")


def add_real_server(acme, directory, code, profile, program, *arguments):
    """Register a local command with only its profile, and check that every entry of the profile fits."""
    path = f"{Path(require_program('node')).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"HOME": str(directory), "PATH": path, "MEMORY_FILE_PATH": str(directory / "memory.jsonl")}
    command = [require_program(program), *map(str, arguments)]
    acme.apply(**build_sections(code, command=command, cwd=str(directory), env=env, timeout="120s", profile=profile))
    check_profile_fits(profile)


def check_profile_fits(name):
    tools, profile = list(Tool.objects.filter(active=True)), load_profiles()[name]
    assert recognize_profile(tools) is profile
    assert index_by_name(tool for tool in tools if tool.profile == name).keys() == profile.tools.keys()


def request_call(acme, tool_name, **arguments):
    return Call.objects.get(pk=acme.mcp("member").ask(tool_name, **arguments))


def read_context(acme, call):
    return acme.api("reviewer").get(f"approvals/{call.pk}/context").text


def approve_and_dispatch(acme, call):
    acme.api("reviewer").post(f"approvals/{call.pk}/approve", json={}).raise_for_status()
    return dispatch_call(call)


def dispatch_call(call):
    dispatch_approved_calls(call)
    call.refresh_from_db()
    return call.state


def check_first_screen(page, name, locator):
    """`locator` must be visible without scrolling, on a phone and on a desktop."""
    for device, options in DEVICES.items():
        page.set_viewport_size(options["viewport"])
        expect(locator).to_be_in_viewport()
        if SCREENSHOTS:
            page.screenshot(path=Path(SCREENSHOTS, f"{name}-{device}.png"))
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def approve_on_page(page, call):
    if call.side_effects == "destructive":
        page.once("dialog", lambda dialog: dialog.accept())
    with page.expect_response(lambda response: response.request.method == "POST"):
        page.locator("button.primary", has_text="Approve").first.click()
    return dispatch_call(call)


@pytest.mark.unit
@pytest.mark.parametrize("profile", load_profiles().values(), ids=load_profiles())
def test_a_profile_itself_removes_no_approval_and_its_suggestions_are_valid(profile):
    assert [name for name, metadata in profile.tools.items() if metadata.read_when] == []
    for suggestion in profile.suggestions.auto_approvals:
        AutoApprovalDefinition.model_validate(suggestion)


@pytest.mark.timeout(400)
def test_filesystem_shows_the_changed_line_and_keeps_a_concurrent_change(acme, tmp_path, page):
    file = tmp_path / "rates.py"
    file.write_text(RATES)
    add_real_server(acme, tmp_path, "files", "filesystem", "mcp-server-filesystem", tmp_path)
    call = request_call(acme, "files_write_file", path=str(file), content=NEW_RATES)

    acme.sign_in(page, "reviewer", call.get_absolute_url())
    expect(page.locator(".rendering-diff ins")).to_have_count(1)
    assert "rate_100 " not in page.locator(".rendering-diff").inner_text()
    check_first_screen(page, "file-diff", page.locator(".rendering-diff ins", has_text="20"))

    colleagues_rates = RATES.replace("region 7\n", "region 7, audited\n")
    file.write_text(colleagues_rates)
    assert (approve_on_page(page, call), file.read_text()) == ("held", colleagues_rates)
    acme.sign_in(page, "reviewer", call.get_absolute_url())
    check_first_screen(page, "file-changed", page.locator("#context-change ins", has_text="audited"))
    assert (approve_on_page(page, call), file.read_text()) == ("succeeded", NEW_RATES)

    creation = request_call(acme, "files_write_file", path=str(tmp_path / "new.txt"), content="Hello")
    assert "ENOENT" in read_context(acme, creation)
    assert (approve_and_dispatch(acme, creation), (tmp_path / "new.txt").read_text()) == ("succeeded", "Hello")


@pytest.mark.timeout(400)
def test_git_shows_the_staged_diff_and_commits_only_that(acme, tmp_path, page):
    repository = tmp_path / "repository"
    repository.mkdir()

    def run_git(*arguments):
        command = [require_program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=repository, check=True, capture_output=True, text=True).stdout

    def stage_file(name, text):
        (repository / name).write_text(text)
        run_git("add", name)

    run_git("init")
    stage_file("rates.py", RATES)
    run_git("commit", "-m", "Add the rates")
    stage_file("rates.py", NEW_RATES)
    add_real_server(acme, tmp_path, "git", "git", "mcp-server-git")
    call = request_call(acme, "git_git_commit", repo_path=str(repository), message="Fix a comment")

    acme.sign_in(page, "reviewer", call.get_absolute_url())
    check_first_screen(page, "git-commit", page.locator(".rendering-unified_diff ins", has_text="20"))
    stage_file("unreviewed.py", "pass\n")
    assert approve_on_page(page, call) == "held"
    run_git("rm", "--cached", "unreviewed.py")
    assert approve_and_dispatch(acme, call) == "succeeded"
    assert run_git("show", "--name-only", "--format=%s").split() == ["Fix", "a", "comment", "rates.py"]


@pytest.mark.timeout(400)
def test_postgresql_warns_of_an_update_without_where(acme, tmp_path, page):
    with Postgres.running() as server, psycopg.connect(server.url, autocommit=True) as database:
        database.execute("CREATE TABLE prices AS SELECT generate_series(1, 3) AS id, 10 AS amount")
        add_real_server(acme, tmp_path, "sql", "postgresql", "postgres-mcp", server.url)
        call = request_call(acme, "sql_execute_sql", sql="UPDATE prices SET amount = 0")
        acme.sign_in(page, "reviewer", call.get_absolute_url())
        check_first_screen(page, "sql-update", page.locator(".notice", has_text="no WHERE").first)

        explanation = request_call(acme, "sql_explain_query", sql="DELETE FROM prices WHERE id = 3", analyze=True)
        assert approve_and_dispatch(acme, explanation) == "succeeded"
        assert database.execute("SELECT count(*) FROM prices").fetchone() == (2,)

        assert request_call(acme, "sql_execute_sql", sql="SELECT count(*) FROM prices").state == "held"
        read_when = load_profiles()["postgresql"].suggestions.read_when["execute_sql"]
        acme.apply(tools=[{"code": "sql.execute_sql", "read_when": read_when}])
        assert "Decimal('10.0" in str(acme.mcp("member").call("sql_execute_sql", sql="SELECT avg(amount) FROM prices"))


@pytest.mark.timeout(400)
def test_memory_shows_the_entities_that_a_deletion_removes(acme, tmp_path):
    add_real_server(acme, tmp_path, "memory", "memory", "mcp-server-memory")
    entities = [{"name": "Ada", "entityType": "person", "observations": ["Prefers tea"]}]
    assert approve_and_dispatch(acme, request_call(acme, "memory_create_entities", entities=entities)) == "succeeded"
    deletion = request_call(acme, "memory_delete_entities", entityNames=["Ada"])
    assert "Prefers tea" in read_context(acme, deletion)
    assert approve_and_dispatch(acme, deletion) == "succeeded"


@pytest.mark.timeout(400)
def test_playwright_shows_the_page_of_the_requesters_session(acme, tmp_path, site):
    options = ["--headless", "--isolated", "--no-sandbox", "--allowed-origins", site]
    options += ["--executable-path", require_program("chromium-headless-shell")]
    add_real_server(acme, tmp_path, "web", "playwright", "playwright-mcp", *options)
    navigation = request_call(acme, "web_browser_navigate", url=f"{site}/accounts/login/")
    assert approve_and_dispatch(acme, navigation) == "succeeded"
    assert "Password" in read_context(acme, request_call(acme, "web_browser_press_key", key="Enter"))


def test_github_fits_its_published_tool_list(acme):
    tools = json.loads(require_real_data("tool-lists/github-2026-08.json").read_text())["github"]
    with Upstream(tools) as github:
        acme.apply(**github.sections("github", profile="github"))
    check_profile_fits("github")


def build_sql_tools():
    """Return the tools by which the `postgresql` profile is recognized."""
    return [
        build_tool(name, inputSchema={"type": "object", "properties": {key: {"type": "string"} for key in keys}})
        for name, keys in load_profiles()["postgresql"].recognized_by.items()
    ]


def get_summary():
    return Tool.objects.get(code="db.execute_sql").metadata.summary


def test_one_click_accepts_the_tools_and_the_profile(acme, page):
    make_host_operator(acme)
    with Upstream(build_sql_tools()) as upstream:
        acme.api("admin").post("servers", json={"code": "db", "address": upstream.url}).raise_for_status()
        acme.sign_in(page, "admin", "/servers/db/changes/")
        check_first_screen(page, "profile-offer", page.get_by_label("Also accept the PostgreSQL profile"))
        page.get_by_role("button", name="Accept all").click()
        check_first_screen(page, "profile-accepted", page.get_by_role("heading", name="db", level=1))
        expect(page.get_by_role("button", name="Remove the profile")).to_be_visible()
        assert get_summary() == "Run {sql}"

        page.get_by_role("button", name="Remove the profile").click()
        expect(page.get_by_role("button", name="Accept the profile")).to_be_visible()
        assert get_summary() == ""


def test_rest_offers_and_accepts_a_profile_which_the_export_keeps(acme):
    with Upstream(build_sql_tools()) as upstream:
        acme.apply(**upstream.sections("db"))
        api = acme.api("admin")
        assert (api.get("servers/db/profile").json(), get_summary()) == ({"accepted": "", "offered": "postgresql"}, "")
        assert get_error_reason(api.patch("servers/db/profile", json={"accepted": "git"})) == "profile_mismatch"
        accepted = api.patch("servers/db/profile", json={"accepted": "postgresql"}).json()
        assert (accepted, get_summary()) == ({"accepted": "postgresql", "offered": ""}, "Run {sql}")

        acme.path.write_text(export_organization(acme.row))
        assert apply_file(acme.path).changes == []
        acme.apply()  # the file declared the profile, and now omits it
        assert get_summary() == ""


@pytest.mark.parametrize(("name", "code"), [("postgres", "profile_not_found"), ("git", "profile_mismatch")])
def test_a_wrong_profile_is_refused_with_its_line(acme, name, code):
    with Upstream(build_sql_tools()) as upstream, raises_error(code, match=r"line \d+: servers\[0\]\.profile"):
        acme.apply(**upstream.sections("db", profile=name))
    assert not Tool.objects.filter(code="db.execute_sql").exists()


def test_the_same_tool_names_with_other_arguments_are_not_recognized(acme):
    with Upstream([build_tool(tool["name"]) for tool in build_sql_tools()]) as upstream:
        acme.apply(**upstream.sections("db"))
    assert acme.api("admin").get("servers/db/profile").json()["offered"] == ""
