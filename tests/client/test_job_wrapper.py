import signal
import socket
import uuid

import pytest


def test_job_keeps_its_streams_and_status_and_reports_tools(run_client, fake_server):
    script = 'cat; printf "a.x\\na.x\\n" >> "$COUNTERSIGN_CALLED_TOOLS_FILE"; exit 3'
    process = run_client("run", "digest", "--declared-tools", "a.x,b.y", "--", "sh", "-c", script, stdin="input")
    assert (process.returncode, process.stdout, process.stderr) == (3, "input", "")
    lookup, start, finish = fake_server.requests
    run_id = uuid.UUID(start.path.removeprefix("/ping/secret/start?rid="))
    assert (lookup.path, finish.path) == ("/api/v1/external-schedules/digest", f"/ping/secret/3?rid={run_id}")
    assert [request.headers["Authorization"] for request in fake_server.requests] == ["Bearer test-token", None, None]
    assert finish.body == {"declared_tools": ["a.x", "b.y"], "called_tools": ["a.x"]}


@pytest.mark.parametrize(("command", "expected"), [("./missing", 127), ("./data", 126), ("./script", 9)])
def test_exit_status_equals_a_shells(run_client, fake_server, tmp_path, command, expected):
    (tmp_path / "data").touch()
    (tmp_path / "script").write_text("exit 9\n")
    (tmp_path / "script").chmod(0o700)
    process = run_client("run", "job", "--", command, COUNTERSIGN_CHECK_IN_URL=f"{fake_server.url}/p/")
    assert process.returncode == expected
    assert [(r.path.split("?")[0], r.body) for r in fake_server.requests] == [("/p/start", {}), (f"/p/{expected}", {})]


def test_signal_is_forwarded_and_reported(start_client, fake_server):
    with start_client("run", "job", "--", "sh", "-c", "echo ready; exec sleep 30") as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert fake_server.requests[-1].path.startswith("/ping/secret/143?")


@pytest.mark.parametrize("is_listening", [False, True])
def test_job_succeeds_when_the_server_refuses_or_stalls(run_client, is_listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}/secret"
        process = run_client("run", "job", "--url", url, "--", "echo", "--", "done")
    assert (process.returncode, process.stdout) == (0, "-- done\n")
    assert "check-in" in process.stderr
    assert "secret" not in process.stderr


def test_server_error_is_retried(run_client, fake_server):
    fake_server.statuses = [200, 503]
    assert run_client("run", "job", "--url", fake_server.url, "--", "true").stderr == ""
    assert [request.path.split("?")[0] for request in fake_server.requests] == ["/start", "/0", "/0"]
