import json
import subprocess
import sys

import pytest

from tests.client.conftest import CLIENT_DIRECTORY

OWN_HOOK = {"matcher": "Bash", "hooks": [{"type": "command", "command": "audit"}]}


@pytest.fixture
def run_python(tmp_path):
    def run_process(*arguments, stdin=""):
        environment = {"PYTHONPATH": str(CLIENT_DIRECTORY), "HOME": str(tmp_path)}
        return subprocess.run(
            [sys.executable, *arguments], env=environment, input=stdin, capture_output=True, text=True
        )

    return run_process


@pytest.fixture
def install_hook(run_python):
    return lambda *arguments, stdin: run_python("-m", "countersign_client.hook", "install", *arguments, stdin=stdin)


def test_install_shows_the_change_and_merges_it_after_confirmation(install_hook, tmp_path):
    target = tmp_path / "dotfile.json"
    target.write_text(original := json.dumps({"model": "opus", "hooks": {"PreToolUse": [OWN_HOOK]}}))
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").symlink_to(target)
    declined = install_hook("claude-code", "--server", "old", stdin="")
    assert (declined.returncode, "--server old" in declined.stdout, target.read_text()) == (1, True, original)
    for server in ("old", "laptop"):
        assert install_hook("claude-code", "--server", server, stdin="y\n").returncode == 0
    settings = json.loads(target.read_text())
    own, added = settings["hooks"]["PreToolUse"]
    assert (settings["model"], own, added["hooks"][0]["timeout"]) == ("opus", OWN_HOOK, 600)
    assert added["hooks"][0]["command"].endswith("--server laptop --timeout 570 || exit 2")
    assert install_hook("claude-code", "--server", "laptop", stdin="").returncode == 0


@pytest.mark.parametrize("text", ["{", "[]", '{"hooks": {"BeforeTool": {}}}', '{"hooks": {"BeforeTool": [1]}}'])
def test_install_leaves_malformed_settings_unchanged(install_hook, tmp_path, text):
    (path := tmp_path / "settings.json").write_text(text)
    result = install_hook("gemini", "--server", "laptop", "--settings", str(path), stdin="y\n")
    assert (result.returncode, path.read_text()) == (1, text)
    assert result.stderr.startswith(f"countersign-hook: {path}: ")


def test_install_names_the_line_of_a_comment(install_hook, tmp_path):
    (path := tmp_path / "settings.json").write_text(text := '\n\n{\n  // dark\n  "ui": {}\n}')
    result = install_hook("gemini", "--server", "laptop", "--settings", str(path), stdin="y\n")
    assert (result.returncode, path.read_text()) == (1, text)
    assert "line 4, column 3" in result.stderr and "comments" in result.stderr


@pytest.mark.parametrize(
    ("settings", "is_disabled"),
    [({"hooksConfig": None}, False), ({"hooksConfig": {"enabled": False}}, True), ({"disableAllHooks": True}, True)],
)
def test_install_warns_if_the_settings_disable_hooks(install_hook, tmp_path, settings, is_disabled):
    (path := tmp_path / "settings.json").write_text(json.dumps(settings))
    result = install_hook("gemini", "--server", "laptop", "--settings", str(path), stdin="y\n")
    assert (result.returncode, "disables all hooks" in result.stdout) == (0, is_disabled)


def test_the_hook_imports_no_slow_module(run_python):
    code = "import sys, countersign_client.hook.command; print(*sys.modules)"
    modules = set(run_python("-S", "-c", code).stdout.split())
    assert "socket" in modules
    assert not modules & {"argparse", "dataclasses", "email", "http", "pathlib", "ssl", "typing"}


def test_the_hook_denies_if_its_input_never_ends():
    command = [sys.executable, "-m", "countersign_client.hook", "gemini", "--server", "laptop", "--timeout", "0.1"]
    with subprocess.Popen(command, cwd=CLIENT_DIRECTORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.read())["decision"] == "deny"
