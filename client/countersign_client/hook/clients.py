"""The hook formats of each coding agent. No reply grants a permission, so the client's own checks still apply."""

from __future__ import annotations

import json
import os
import re
import time

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from countersign_client.hook.events import Event

MAX_OUTPUT_LENGTH = 64_000
TRANSCRIPT_TAIL_BYTES = 8 * 1024 * 1024
TRANSCRIPT_TIMEOUT_SECONDS = 2


def build_outcome(has_failed: bool, output: str = "", exit_code: int | None = None) -> dict[str, Any]:
    outcome = "failed" if has_failed else "succeeded"
    return {"outcome": outcome, "output": output[-MAX_OUTPUT_LENGTH:], "exit_code": exit_code}


class Client:
    name: str
    before_event = "PreToolUse"
    after_events: tuple[str, ...] = ("PostToolUse",)
    has_tool_use_id = True
    default_timeout = 570  # seconds; less than the client's own default
    workspace_variable = ""
    shell_tools: tuple[str, ...] = ("Bash",)
    # For each file tool, its path argument and whether it changes the file.
    file_tools: dict[str, tuple[str, bool]]

    def get_config_directory(self) -> str:
        raise NotImplementedError

    def read_outcome(self, event: Event) -> dict[str, Any] | None:
        """Return the body of a report, or None if `event` does not show how the tool ended."""
        raise NotImplementedError

    def build_denial(self, reason: str) -> dict[str, Any]:
        return self._build_output(permissionDecision="deny", permissionDecisionReason=reason)

    def build_edit(self, tool_input: dict[str, Any], note: str) -> dict[str, Any]:
        return self._build_output(updatedInput=tool_input, additionalContext=note)

    def build_context(self, event: Event, text: str) -> dict[str, Any]:
        """Return the reply that gives `text` to the model along with the tool's result."""
        return self._build_output(hookEventName=event.name, additionalContext=text)

    def _build_output(self, **fields: object) -> dict[str, Any]:
        return {"hookSpecificOutput": {"hookEventName": self.before_event, **fields}}


class ClaudeCode(Client):
    name = "claude-code"
    after_events = ("PostToolUse", "PostToolUseFailure")
    workspace_variable = "CLAUDE_PROJECT_DIR"
    file_tools = {
        "Read": ("file_path", False),
        "Glob": ("path", False),
        "Grep": ("path", False),
        "Edit": ("file_path", True),
        "Write": ("file_path", True),
        "NotebookEdit": ("notebook_path", True),
    }

    def get_config_directory(self) -> str:
        return os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")

    def read_outcome(self, event: Event) -> dict[str, Any] | None:
        if event.name == "PostToolUseFailure":
            error = str(event.fields.get("error", ""))
            match = re.match(r"Exit code (\d{1,3})\b", error)
            return build_outcome(True, error, int(match[1]) if match else None)
        response = event.fields.get("tool_response")
        if event.tool_name not in self.shell_tools or not isinstance(response, dict):
            return build_outcome(False)
        if response.get("backgroundTaskId"):
            return None
        output = "\n".join(str(response[name]) for name in ("stdout", "stderr") if response.get(name))
        return build_outcome(bool(response.get("interrupted")), output)


class Codex(Client):
    name = "codex"
    file_tools = {"view_image": ("path", False)}

    def get_config_directory(self) -> str:
        return os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")

    def build_edit(self, tool_input: dict[str, Any], note: str) -> dict[str, Any]:
        # Codex ignores `updatedInput` without "allow", and applies its own approval policy afterwards in any case.
        return self._build_output(permissionDecision="allow", updatedInput=tool_input, additionalContext=note)

    def read_outcome(self, event: Event) -> dict[str, Any] | None:
        response = event.fields.get("tool_response")
        if event.tool_name == "apply_patch" and (match := re.match(r"Exit code: (\d{1,3})\b", str(response))):
            return build_outcome(match[1] != "0", str(response))
        if event.tool_name not in self.shell_tools:
            return build_outcome(isinstance(response, dict) and bool(response.get("isError")))
        # The event has no exit code. The transcript does, but Codex writes it asynchronously.
        path, deadline = event.fields.get("transcript_path"), time.monotonic() + TRANSCRIPT_TIMEOUT_SECONDS
        while path and time.monotonic() < deadline:
            if (exit_code := _find_exit_code(path, event.fields["tool_use_id"])) is not None:
                return build_outcome(exit_code != 0, str(response or ""), exit_code)
            time.sleep(0.02)
        return None


def _find_exit_code(transcript_path: str, tool_use_id: str) -> int | None:
    with open(transcript_path, "rb") as transcript:
        transcript.seek(max(0, os.path.getsize(transcript_path) - TRANSCRIPT_TAIL_BYTES))
        lines = [line for line in transcript if tool_use_id.encode() in line]
    for line in reversed(lines):
        try:
            item = json.loads(line)["payload"]["item"]
            if item["id"] == tool_use_id:
                return int(item["exit_code"])
        except (ValueError, KeyError, TypeError):  # another kind of record, or one that is partly written
            continue
    return None


class Gemini(Client):
    name = "gemini"
    before_event = "BeforeTool"
    after_events = ("AfterTool",)
    has_tool_use_id = False
    default_timeout = 50
    workspace_variable = "GEMINI_PROJECT_DIR"
    shell_tools = ("run_shell_command",)
    file_tools = {
        "read_file": ("file_path", False),
        "list_directory": ("dir_path", False),
        "glob": ("dir_path", False),
        "grep_search": ("dir_path", False),
        "replace": ("file_path", True),
        "write_file": ("file_path", True),
    }

    def get_config_directory(self) -> str:
        return os.path.join(os.environ.get("GEMINI_CLI_HOME") or os.path.expanduser("~"), ".gemini")

    def build_denial(self, reason: str) -> dict[str, Any]:
        return {"decision": "deny", "reason": reason}

    def build_edit(self, tool_input: dict[str, Any], note: str) -> dict[str, Any]:
        return self._build_output(tool_input=tool_input) | {"systemMessage": note}

    def read_outcome(self, event: Event) -> dict[str, Any] | None:
        response = event.fields["tool_response"]
        if error := response.get("error"):
            return build_outcome(True, str(error.get("message", "") if isinstance(error, dict) else error))
        if event.tool_name not in self.shell_tools:
            return build_outcome(False)
        # A finished command's text ends with these fields. `Exit Code` is present only if it is not zero.
        trailer = re.search(
            r"(?:\nExit Code: (-?\d{1,3}))?(\nSignal: .*)?(?:\nBackground PIDs: .*)?\nProcess Group PGID: \d+"
            r"(?:\n</untrusted_context>)?\Z",
            str(response.get("llmContent"))[-2000:],
        )
        if trailer is None or event.tool_input.get("is_background"):
            return None
        output = response.get("returnDisplay")
        output = output if isinstance(output, str) else str(response["llmContent"])
        return build_outcome(bool(trailer[1] or trailer[2]), output, None if trailer[2] else int(trailer[1] or 0))


CLIENTS: dict[str, Client] = {client.name: client for client in (ClaudeCode(), Codex(), Gemini())}
