"""The command line parser, and `countersign-hook install`, which merges the hook into a client's settings."""

import argparse
import difflib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from countersign_client import __version__
from countersign_client.hook.clients import CLIENTS, Client

DEFAULT_TIMEOUT_SECONDS = 570
CLIENT_TIMEOUT_MARGIN_SECONDS = 30  # the hook must deny before the client abandons it and runs the tool
INSTALLED_COMMAND = re.compile(r"countersign(-hook'?|_client\.hook) (claude-code|codex|gemini) ")


def parse_timeout(text: str) -> float:
    if not 0 < float(text) <= 86_400:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 86400 seconds")
    return float(text)


def parse_server_code(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,49}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a server's code: at most 50 letters, digits, - and _")
    return text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="countersign-hook",
        description="Ask Countersign before a coding agent uses a tool. Reads COUNTERSIGN_URL and COUNTERSIGN_TOKEN.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    install = commands.add_parser("install", help="add the hook to a client's settings")
    install.add_argument("client", choices=CLIENTS)
    install.add_argument("--settings", type=Path, metavar="FILE", help="the file to change (default: the user's)")
    install.add_argument("--yes", action="store_true", help="write the change without asking")
    timeouts = {install: DEFAULT_TIMEOUT_SECONDS}
    for name, client in CLIENTS.items():
        timeouts[commands.add_parser(name, help=f"handle an event of {name} on stdin")] = client.default_timeout
    for command, timeout in timeouts.items():
        command.add_argument(
            "--server", required=True, type=parse_server_code, metavar="CODE", help="the server's code in Countersign"
        )
        command.add_argument(
            "--timeout",
            type=parse_timeout,
            default=timeout,
            metavar="SECONDS",
            help="how long to wait for a decision (default: %(default)s)",
        )
    return parser


def install_hook(options: argparse.Namespace) -> int:
    client = CLIENTS[options.client]
    default_path = Path(client.get_config_directory(), "hooks.json" if client.name == "codex" else "settings.json")
    path = (options.settings or default_path).resolve()
    try:
        old_text = path.read_text("utf-8-sig") if path.exists() else ""
        settings = _parse_settings(old_text)
        merged = merge_hook(settings, client, options.server, max(1, round(options.timeout)))
        if merged == settings:
            print(f"{path} already has the hook.")
        elif _confirm_change(path, old_text, new_text := _dump_settings(merged, old_text), is_confirmed=options.yes):
            _replace_file(path, new_text)
            print(f"Wrote {path}.")
        else:
            print("Nothing was changed. Answer y, or pass --yes, to write the change.", file=sys.stderr)
            return 1
    except (OSError, ValueError, RecursionError) as error:
        print(f"countersign-hook: {path}: {error}. Nothing was changed.", file=sys.stderr)
        return 1
    match settings:
        case {"disableAllHooks": True} | {"hooksConfig": {"enabled": False}}:
            print(f"Warning: {path} disables all hooks, so the client does not ask Countersign.")
    if client.name == "codex":
        print("Type /hooks in Codex and trust both hooks. Until then Codex skips them, and asks Countersign nothing.")
    print("Start the client with COUNTERSIGN_URL and COUNTERSIGN_TOKEN set. Without them every tool is denied.")
    return 0


def merge_hook(settings: object, client: Client, server: str, timeout: int) -> dict[str, Any]:
    """Return `settings` with this hook in place of an earlier installation. Raise `ValueError` if it is malformed."""
    if not isinstance(settings, dict) or not isinstance(settings.get("hooks", {}), dict):
        raise ValueError("expected a JSON object, in which hooks is an object")
    hooks = dict(settings.get("hooks", {}))
    command = shlex.join([*_get_program(), client.name, "--server", server, "--timeout", str(timeout)])
    client_timeout = (timeout + CLIENT_TIMEOUT_MARGIN_SECONDS) * (1000 if client.name == "gemini" else 1)
    for event_name in (client.before_event, *client.after_events):
        hook = {"type": "command", "command": command, "timeout": client_timeout}
        if event_name == client.before_event:
            hook["command"] = f"{command} || exit 2"  # only 2 blocks, so a missing program would allow the tool
            hook |= {"onFailure": "block"} if client.name == "claude-code" else {}
            hook |= {"name": "Countersign"} if client.name == "gemini" else {"statusMessage": "Asking Countersign"}
        hooks[event_name] = [*_remove_installed_hook(event_name, hooks.get(event_name, [])), {"hooks": [hook]}]
    return settings | {"hooks": hooks}


def _parse_settings(text: str) -> object:
    """Gemini CLI accepts comments in its settings. They are refused here, because rewriting would delete them."""
    try:
        return json.loads(text) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). If the file has comments, "
            'remove them, or pass a new file as --settings and copy its "hooks" into this one'
        ) from error


def _remove_installed_hook(event_name: str, groups: object) -> list[dict[str, Any]]:
    if not isinstance(groups, list):
        raise ValueError(f"hooks.{event_name} must be a list")
    remaining = []
    for index, group in enumerate(groups):
        hooks = group.get("hooks") if isinstance(group, dict) else None
        if not isinstance(hooks, list) or not all(isinstance(hook, dict) for hook in hooks):
            raise ValueError(f"hooks.{event_name}[{index}].hooks must be a list of objects")
        if others := [hook for hook in hooks if not INSTALLED_COMMAND.search(str(hook.get("command")))]:
            remaining.append(group | {"hooks": others})
    return remaining


def _get_program() -> list[str]:
    if Path(sys.argv[0]).name == "countersign-hook":
        return [os.path.abspath(sys.argv[0])]
    return [sys.executable, "-P", "-m", "countersign_client.hook"]  # -P: import nothing from the workspace


def _dump_settings(settings: dict[str, Any], old_text: str) -> str:
    indent = re.search(r"^[ \t]+", old_text, re.MULTILINE)
    return json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"


def _confirm_change(path: Path, old_text: str, new_text: str, *, is_confirmed: bool) -> bool:
    diff = difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), str(path), str(path), lineterm="")
    print("\n".join(diff))
    try:
        return is_confirmed or input("Write this change? [y/N] ").strip().lower() in ("y", "yes")
    except (EOFError, KeyboardInterrupt):
        return False


def _replace_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
    if path.exists():
        shutil.copymode(path, file.name)
    os.replace(file.name, path)
