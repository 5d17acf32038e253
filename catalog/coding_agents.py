"""The built-in tool definitions of coding agents, and the calls that may change an agent's own settings.

`countersign-hook` resolves the paths in a tool's input and adds `cwd`, `workspace`, `paths`, `previous_content` and
`changes_client_settings`. The schemas allow other arguments, because clients add some in most releases.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from catalog.metadata import ToolMetadata
from catalog.models import Server, Tool

ClientName = Literal["claude-code", "codex", "gemini", "python"]
Definition = dict[str, Any]

OTHER_TOOL_NAME = "other_tool"  # stands for every tool without a definition
# A glob that is absolute or has a `..` segment leaves its search directory.
ESCAPING_GLOB = r"(^|[{,])[/~]|[.][.]"
PATH_ARGUMENTS = ("file_path", "notebook_path", "paths")
SETTINGS_PATH = re.compile(
    r"(?<![\w.])\.(claude(?!/worktrees/[\w-])|codex|gemini|mcp\.json)(?![\w-])"
    r"|/etc/(claude-code|codex|gemini-cli)|/(ClaudeCode|GeminiCli)\b|countersign[-_](hook|client)",
    re.IGNORECASE,
)


def _define_tool(
    title: str, description: str, side_effects: str, required: str = "", optional: str = "", **metadata: Any
) -> Definition:
    """`required` and `optional` are argument names with spaces between. All are strings except `paths`."""
    properties = {
        name: {"type": "array", "items": {"type": "string"}} if name == "paths" else {"type": "string"}
        for name in f"{required} {optional}".split()
    }
    return {
        "title": title,
        "description": description,
        "input_schema": {"type": "object", "properties": properties, "required": required.split()},
        "annotations": {"readOnlyHint": side_effects == "read", "destructiveHint": side_effects == "destructive"},
        "declared_side_effects": side_effects,
        "declared_metadata": ToolMetadata.model_validate(metadata).to_layer(),
    }


def _define_read(title: str, path: str, *, required: str = "", glob: str = "") -> Definition:
    """A read outside the workspace can expose secrets, so the tool is a write that `read_when` exempts."""
    condition = f'args.workspace != "" && path.within(args.{path}, args.workspace)'
    if glob:
        condition += f' && !args.{glob}.matches("{ESCAPING_GLOB}")'
    description = "Runs at once inside the workspace, and needs approval anywhere else."
    summary = f"Search {{{path}}} for {{{required}}}" if required else f"Read {{{path}}}"
    return _define_tool(
        title, description, "write", f"{path} {required} workspace", summary=summary, read_when=condition
    )


def _define_change(title: str, path: str, new_text: str, old_text: str) -> Definition:
    return _define_tool(
        title,
        "Changes a file on the member's computer.",
        "write",
        f"{path} {new_text} workspace",
        old_text,
        summary=f"{title.split(maxsplit=1)[0]} {{{path}}}",
        display={new_text: {"kind": "diff", "against": old_text, "file_name_from": path}},
    )


def _define_session_tools(names: str) -> dict[str, Definition]:
    description = "Affects only the coding agent's own session."
    return {name: _define_tool("", description, "read") for name in names.split()}


SHELL = _define_tool(
    "Run a shell command",
    "Runs a command on the member's computer, with the member's rights.",
    "destructive",
    "command cwd",
    "description",
    summary="{command}",
    display={"command": "shell"},
    editable=["command"],
)
EDIT = _define_change("Edit a file", "file_path", "new_string", "old_string")
WRITE = _define_change("Write a file", "file_path", "content", "previous_content")
WEB_SEARCH = _define_tool(
    "Search the web", "Sends a query to a search engine.", "write", "query", summary="Search the web for {query}"
)
FETCH_DESCRIPTION = "Requests a URL, which can carry data to its host."
OTHER_TOOL = _define_tool(
    "Use another tool",
    "Any tool of the coding agent that has no definition of its own, including those of other MCP servers.",
    "destructive",
    "tool_name",
    summary="Use {tool_name}",
)
OTHER_TOOL["input_schema"]["properties"]["tool_input"] = {"type": "object"}

DEFINITIONS_BY_CLIENT: dict[str, dict[str, Definition]] = {
    "claude-code": {
        "Bash": SHELL,
        "Read": _define_read("Read a file", "file_path"),
        "Glob": _define_read("Find files", "path", required="pattern", glob="pattern"),
        "Grep": _define_read("Search in files", "path", required="pattern"),
        "Edit": EDIT,
        "Write": WRITE,
        "NotebookEdit": _define_tool(
            "Edit a notebook",
            "Changes a cell of a notebook on the member's computer.",
            "write",
            "notebook_path workspace",
            "new_source",
            summary="Edit {notebook_path}",
            display={"new_source": "code"},
        ),
        "WebFetch": _define_tool(
            "Fetch a URL", FETCH_DESCRIPTION, "write", "url", "prompt", summary="Fetch {url}", destinations=["url"]
        ),
        "WebSearch": WEB_SEARCH,
        "Agent": _define_tool(
            "Start a subagent",
            "Runs at once unless it has its own isolation. Each tool that the subagent uses is a call of its own.",
            "write",
            "prompt",
            "isolation",
            read_when="!has(args.isolation)",
        ),
        **_define_session_tools(
            "AskUserQuestion CronList EnterPlanMode ExitPlanMode ListAgents ReportFindings TaskCreate TaskGet TaskList "
            "TaskOutput TaskStop TaskUpdate TodoWrite ToolSearch"
        ),
    },
    "codex": {
        "Bash": SHELL,
        "apply_patch": _define_tool(
            "Apply a patch",
            "Adds, changes, moves or deletes files on the member's computer.",
            "write",
            "command paths workspace",
            summary="Edit {paths}",
            display={"command": {"kind": "code", "language": "diff"}},
        ),
        "view_image": _define_read("View an image", "path"),
        **_define_session_tools("list_agent_models request_user_input tool_search update_plan"),
    },
    "gemini": {
        "run_shell_command": SHELL,
        "read_file": _define_read("Read a file", "file_path"),
        "list_directory": _define_read("List a directory", "dir_path"),
        "glob": _define_read("Find files", "dir_path", required="pattern", glob="pattern"),
        "grep_search": _define_read("Search in files", "dir_path", required="pattern"),
        "replace": EDIT,
        "write_file": WRITE,
        "web_fetch": _define_tool("Fetch URLs", FETCH_DESCRIPTION, "write", "", "prompt url", summary="Fetch {prompt}"),
        "google_web_search": WEB_SEARCH,
        **_define_session_tools(
            "ask_user enter_plan_mode exit_plan_mode list_background_processes read_background_output update_topic "
            "write_todos"
        ),
    },
}


def build_tool_definitions(server_code: str, client: str) -> dict[str, Definition]:
    """Return the `Tool` field values by code. A `python` server has none, because its client registers them."""
    if client == Server.Client.PYTHON:
        return {}
    definitions = DEFINITIONS_BY_CLIENT[client] | {OTHER_TOOL_NAME: OTHER_TOOL}
    return {f"{server_code}.{name}": values | {"upstream_name": name} for name, values in definitions.items()}


def may_change_client_settings(tool: Tool, arguments: Mapping[str, Any]) -> bool:
    """Whether a call names a coding agent's settings or hook files. Only a person can approve such a call."""
    if tool.server.client not in DEFINITIONS_BY_CLIENT:
        return False
    if arguments.get("changes_client_settings"):
        return True
    if tool.upstream_name == OTHER_TOOL_NAME:
        names: tuple[str, ...] = ("tool_input",)
    else:
        names = ("command", "cwd") if tool.upstream_name in ("Bash", "run_shell_command") else PATH_ARGUMENTS
    values = [arguments.get(name, "") for name in names]
    text = " ".join(value if isinstance(value, str) else json.dumps(value).replace("\\n", " ") for value in values)
    unquoted = re.sub(r"""['"\\]""", "", text)  # a shell reads .cl""aude as .claude
    if ".." in unquoted:  # a path can leave a worktree again
        unquoted = unquoted.replace("/worktrees/", "/")
    return bool(SETTINGS_PATH.search(unquoted))
