"""Initial values for the editor of rules and policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from catalog.models import Tool
from policies.auto_approvals import is_coverable
from policies.condition_builder import OPERATORS
from policies.snapshot import PolicySnapshot

MAX_RECIPE_TOOLS = 5


@dataclass(frozen=True)
class Recipe:
    label: str
    values: dict[str, Any]  # by form field


RULE_RECIPES = {
    "large": Recipe("Hold large amounts", {"name": "Large amounts need approval", "when": "args.amount > 100"}),
    "total": Recipe(
        "Limit an hour's total",
        {"name": "Over 100 an hour needs approval", "within": "1h", "sum": "args.amount", "over": "100"},
    ),
    "loop": Recipe(
        "Stop a looping agent",
        {"name": "Stop a looping agent", "tool_codes": "*", "within": "1m", "over": "60", "effect": "deny"},
    ),
    "destinations": Recipe(
        "Hold new destinations", {"name": "New destinations need approval", "when": "size(call.new_destinations) > 0"}
    ),
    "sensitive": Recipe(
        "Deny sensitive data",
        {"name": "No sensitive data", "tool_codes": "*", "when": "size(call.sensitive_data) > 0", "effect": "deny"},
    ),
}
# The policy's name, the argument names that it fits, their JSON types, an operator and an example value.
_POLICY_RECIPES: dict[str, tuple[str, tuple[str, ...], tuple[str, ...], str, Any]] = {
    "amount": ("Small amounts", ("amount", "total"), ("number", "integer"), "at_most", 20),
    "sql": ("SQL that only reads", ("sql", "statement"), ("string",), "read_only", None),
    "path": ("Files in one directory", ("path", "file_path"), ("string",), "within", "/srv/docs"),
    "shell": ("Listed shell commands", ("command",), ("string",), "commands", ["git status", "git diff", "ls *"]),
    "mail": ("Mail to one domain", ("to", "recipients"), ("string", "array"), "domains", ["example.com"]),
    "url": ("Requests to one site", ("url",), ("string",), "hosts", ["example.com"]),
}


def build_policy_recipes(snapshot: PolicySnapshot) -> dict[str, Recipe]:
    """Return the recipes that fit a write in the catalog, each with the tools that it fits."""
    return snapshot.memoize("policy_recipes", lambda: _match_recipes(snapshot.match_tools(["*"])))


def _match_recipes(tools: Sequence[Tool]) -> dict[str, Recipe]:
    writes = [tool for tool in tools if is_coverable(tool)]
    codes_by_argument: dict[tuple[str, str], list[str]] = {}
    for tool in writes:
        for name, schema in tool.input_schema.get("properties", {}).items():
            if isinstance(schema, dict):
                codes_by_argument.setdefault((name, str(schema.get("type"))), []).append(tool.code)
    recipes = {}
    for key, (label, names, json_types, operator, value) in _POLICY_RECIPES.items():
        arguments = ((name, json_type) for name in names for json_type in json_types)
        if argument := next((argument for argument in arguments if argument in codes_by_argument), None):
            field = f"args.{argument[0]}"
            condition = OPERATORS[operator].format_clause(field, value)
            if operator == "at_most":  # a negative amount of any size is also "at most" the value
                condition = f"{OPERATORS['at_least'].format_clause(field, 0)} && {condition}"
            codes = codes_by_argument[argument][:MAX_RECIPE_TOOLS]
            recipes[key] = Recipe(label, {"name": label, "tool_codes": codes, "when": condition})
    if codes := [tool.code for tool in writes if tool.metadata.destinations]:
        label = "Known destinations"
        recipes["known"] = Recipe(label, {"name": label, "tool_codes": codes[:MAX_RECIPE_TOOLS]})
    return recipes
