import asyncio
import io
import json
import sys
import tracemalloc
from itertools import chain, repeat

import anyio
import psutil
import pytest
from django.core.management import CommandError, call_command

from calls.sender import OutgoingCall, send_call
from catalog.clients.connections import _sessions, close_all_connections
from catalog.clients.stdio_limits import SizeLimitedLineStream
from catalog.models import Server
from catalog.tasks import get_due_servers
from core.event_loop import run_coroutine
from harness.clients import get_state, get_text
from harness.concurrency import wait_until
from harness.prerequisites import require_program
from policies.snapshot import get_snapshot
from tests.support import local_server
from tests.support.errors import get_error_reason
from tests.support.mcp_servers import build_sections, make_host_operator

COMMAND = [sys.executable, "-S", local_server.__file__]


def get_running_pids():
    children = (child for child in psutil.Process().children(recursive=True) if child.status() != "zombie")
    return [child.pid for child in children if local_server.__file__ in child.cmdline()]


def get_process_info(org):
    return json.loads(get_text(org.mcp("member").call("local_about")))


@pytest.fixture
def local(acme, tmp_path):
    acme.apply(**build_sections("local", "auto", command=COMMAND, cwd=str(tmp_path), env={"KEY": "k"}))
    return acme


def test_a_command_gets_only_its_variables_its_directory_and_a_minimal_path(local, tmp_path):
    info = get_process_info(local)
    assert info["env"].keys() - {"LC_CTYPE"} == {"KEY", "PATH"}  # Python sets LC_CTYPE itself
    assert info["env"]["PATH"].endswith(":/usr/local/bin:/usr/bin:/bin")
    assert info["cwd"] == str(tmp_path)


def test_a_thousand_calls_use_one_process_which_shutdown_ends(local):
    snapshot = get_snapshot(local.row.pk)
    call = OutgoingCall(snapshot, local.member("member").pk, "local.assistant", snapshot.tools["local.about"], {})

    async def send_thousand_calls():
        return [outcome for _ in range(20) for outcome in await asyncio.gather(*(send_call(call) for _ in range(50)))]

    pids = {json.loads(outcome.result["content"][0]["text"])["pid"] for outcome in run_coroutine(send_thousand_calls())}
    assert list(pids) == get_running_pids()
    run_coroutine(close_all_connections())
    assert get_running_pids() == []


def test_a_crash_leaves_the_write_unknown_and_the_next_call_starts_it_again(local, tmp_path):
    first = get_process_info(local)["pid"]
    assert get_state(local.mcp("member").call("local_crash")) == "unknown"
    assert get_process_info(local)["pid"] != first
    assert (tmp_path / "crashes").read_text() == "x"
    assert len(get_running_pids()) == 1


def test_a_command_that_answers_nothing_any_more_is_replaced(local):
    first = get_process_info(local)["pid"]
    (connection,) = _sessions.values()
    connection.server.timeout_seconds = 0.2  # only now, since starting may take longer
    assert "timed out" in get_text(local.mcp("member").call("local_stall"))
    wait_until(lambda: not psutil.pid_exists(first))
    connection.server.timeout_seconds = 30  # the snapshot shares this row
    assert get_process_info(local)["pid"] != first


def test_deactivating_stops_the_command(local):
    pid = get_process_info(local)["pid"]
    local.api("admin").patch("servers/local", json={"active": False}).raise_for_status()
    wait_until(lambda: not psutil.pid_exists(pid))


def test_a_result_past_the_limit_is_not_passed_on(local, settings):
    settings.MAX_RESULT_BYTES = 10_000
    pid = get_process_info(local)["pid"]
    assert "10,000 bytes" in get_text(local.mcp("member").call("local_large"))
    assert get_process_info(local)["pid"] == pid


@pytest.mark.unit
@pytest.mark.parametrize(
    ("start", "end", "expected_ids"),
    [
        ('{"jsonrpc": "2.0", "id": 7, "result": {"id": 1, "text": "', '"}}', [7]),  # as Python's SDK writes it
        ('{"result":{"id":1,"text":"', '","id":2},"jsonrpc":"2.0","id":7}\r', [7]),  # as TypeScript's does
        ('{"jsonrpc":"2.0","id":7,"method":"ping","params":{"text":"', '"}}', []),
    ],
)
def test_a_long_line_is_not_kept_and_fails_only_the_call_that_it_answers(settings, start, end, expected_ids):
    settings.MAX_RESULT_BYTES = 100_000
    chunks = chain(
        [f'{{"id":6}}\n{start}'.encode()], repeat(b"x" * 50_000, 1000), [f'{end}\n{{"id"'.encode(), b":8}\n"]
    )

    class Pipe:
        async def receive(self):
            if chunk := next(chunks, None):
                return chunk
            raise anyio.EndOfStream

    async def read_lines():
        return "".join([lines async for lines in SizeLimitedLineStream(Pipe())])

    tracemalloc.start()
    try:
        messages, (_, peak) = run_coroutine(read_lines()).splitlines(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert [json.loads(message)["id"] for message in messages] == [6, *expected_ids, 8]
    assert peak < 10_000_000  # of a line of 50 MB


def test_nothing_starts_until_the_operator_allows_it(acme, tmp_path, monkeypatch):
    admin, marker_path = acme.api("admin"), tmp_path / "started"
    added = admin.post("servers", json={"code": "local", "command": [*COMMAND, str(marker_path)]}).json()
    assert admin.post("servers/local/allow", json={"fingerprint": added["fingerprint"]}).status_code == 403
    assert [admin.post(f"servers/local/{step}").status_code for step in ("sync", "test")] == [422, 422]
    assert "countersign allow local --org acme" in acme.pages("admin").get("/servers/local/").text
    Server.objects.update(next_check_at="2020-01-01T00:00Z")
    assert [server.code for server in get_due_servers()] == ["helpdesk"]
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    with pytest.raises(CommandError, match="not allowed"):
        call_command("allow", "local", org="acme", stdout=io.StringIO())
    assert not marker_path.exists()

    call_command("allow", "local", org="acme", yes=True, stdout=(output := io.StringIO()))
    assert marker_path.exists()
    assert str(marker_path) in output.getvalue()
    assert admin.get("servers/local").json()["waiting"] == 4


@pytest.mark.parametrize("edit", [{"env": {"OTHER": "1"}}, {"cwd": "/"}, {"command": [*COMMAND, "--other"]}])
def test_an_admin_s_edit_needs_allowing_again(local, edit):
    fingerprint = local.api("admin").get("servers/local").json()["fingerprint"]
    assert not local.api("admin").patch("servers/local", json=edit).json()["host_approved"]
    assert "has not allowed" in get_text(local.mcp("member").call("local_about"))
    local.apply()  # the file allowed its own command, and not this one
    assert not Server.objects.get(code="local").host_approved
    make_host_operator(local)
    assert local.api("admin").post("servers/local/allow", json={"fingerprint": fingerprint}).status_code == 409


def test_the_operator_allows_a_command_on_its_page(acme):
    pages = acme.pages("admin")
    pages.post("/servers/-/add/?kind=local", {"code": "local", "command": " ".join(COMMAND)})
    make_host_operator(acme)
    fingerprint = Server.objects.get(code="local").fingerprint
    assert fingerprint in pages.get("/servers/local/").text
    assert "Accept all 4" in pages.post("/servers/local/allow/", {"seen": fingerprint}, follow=True).text


def test_a_command_that_exits_or_is_missing_is_not_added(acme):
    make_host_operator(acme)
    for command, reason, expected_text in [
        ([sys.executable, "-c", "pass"], "server_unreachable", "exited"),
        (["no-such-program"], "command_not_found", "no-such-program"),
    ]:
        response = acme.api("admin").post("servers", json={"code": "local", "command": command})
        assert get_error_reason(response) == reason
        assert expected_text in response.text
    assert not Server.objects.filter(code="local").exists()


def connect_reference_server(org, name, *args, **server):
    command = [require_program(f"mcp-server-{name}"), *args]
    org.apply(**build_sections(name, "auto", command=command, **server))
    return org.mcp("member")


def test_the_filesystem_server(acme, tmp_path):
    client, path = connect_reference_server(acme, "filesystem", str(tmp_path)), tmp_path / "note.txt"
    assert not client.call("filesystem_write_file", path=str(path), content="héllo").is_error
    assert path.read_text() == get_text(client.call("filesystem_read_text_file", path=str(path))) == "héllo"


def test_the_memory_server(acme, tmp_path):
    client = connect_reference_server(acme, "memory", env={"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")})
    client.call("memory_create_entities", entities=[{"name": "Ann", "entityType": "person", "observations": []}])
    assert client.call("memory_read_graph").structured_content["entities"][0]["name"] == "Ann"


def test_the_everything_server(acme):
    client = connect_reference_server(acme, "everything", "stdio")
    assert "hi" in get_text(client.call("everything_echo", message="hi"))
    assert "image" in [block.type for block in client.call("everything_get-tiny-image").content]
    assert "temperature" in client.call("everything_get-structured-content", location="Chicago").structured_content


def test_the_time_server(acme):
    arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00" in get_text(connect_reference_server(acme, "time").call("time_convert_time", **arguments))
