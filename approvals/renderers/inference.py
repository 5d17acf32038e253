"""Selection of a renderer for an argument that has no `display` metadata."""

import re
from collections.abc import Mapping

from approvals.renderers.code import find_syntax
from approvals.renderers.context import RenderOptions
from approvals.renderers.tables import MAX_COLUMNS

EDIT_KEYS = [("oldText", "newText"), ("old_string", "new_string"), ("old_text", "new_text"), ("old_str", "new_str")]
KIND_BY_FORMAT = {
    **dict.fromkeys(("html", "text/html"), "html"),
    **dict.fromkeys(("markdown", "text/markdown"), "markdown"),
    **dict.fromkeys(("sql", "application/sql"), "sql"),
    **dict.fromkeys(("shell", "application/x-sh"), "shell"),
    **dict.fromkeys(("diff", "text/x-diff"), "unified_diff"),
}
KIND_BY_LAST_WORD = {"sql": "sql", "html": "html", "markdown": "markdown", "command": "shell", "cmd": "shell"}
SQL_PREFIX = re.compile(
    r"\s*+(select\s.*\bfrom\b|insert\s+into\s|update\s+\S+\s+set\s|delete\s+from\s|with\s+\w+\s+as\s*\("
    r"|(create|alter|drop|truncate)\s+(table|index|view|schema|database)\s)",
    re.IGNORECASE | re.DOTALL,
)
PATCH_HEADER = re.compile(r"^@@ -\d+(,\d+)? \+\d+(,\d+)? @@", re.MULTILINE)
SAMPLE_LENGTH = 2000


def infer_display(
    name: str,
    value: object,
    schema: Mapping[str, object] | None = None,
    arguments: Mapping[str, object] | None = None,
) -> tuple[str, RenderOptions]:
    """Return the kind and options for the argument `name`. `arguments` supplies its siblings, such as `path`.

    The caller controls `value`, so it alone never selects a kind that interprets markup. Amounts are never inferred,
    because a name does not say whether 500 is in major or minor units.
    """
    schema, arguments = schema or {}, arguments or {}
    if not isinstance(value, str):
        return _infer_structured_display(value)
    for key in ("contentMediaType", "format"):
        if kind := KIND_BY_FORMAT.get(str(schema.get(key))):
            return kind, RenderOptions()
    for old_key, new_key in EDIT_KEYS:
        if name == new_key and isinstance(old_text := arguments.get(old_key), str):
            return "diff", RenderOptions(old_text=old_text)
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name[:200])
    last_word = words[-1].lower() if words else ""
    if kind := KIND_BY_LAST_WORD.get("html" if words and words[0].lower() == "html" else last_word):
        return kind, RenderOptions()
    sample = value[:SAMPLE_LENGTH]
    if last_word in ("query", "statement") and SQL_PREFIX.match(sample):
        return "sql", RenderOptions()
    if last_word in ("diff", "patch") and PATCH_HEADER.search(sample):
        return "unified_diff", RenderOptions()
    if last_word in ("content", "contents", "code", "script", "source"):
        for key in ("language", "path", "file_path", "filename", "file_name"):
            if isinstance(hint := arguments.get(key), str):
                return "code", RenderOptions(language=find_syntax(hint) or "")
    return "text", RenderOptions()


def _infer_structured_display(value: object) -> tuple[str, RenderOptions]:
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        for old_key, new_key in EDIT_KEYS:
            if all(isinstance(row.get(old_key), str) and isinstance(row.get(new_key), str) for row in value):
                return "diff", RenderOptions(old_key=old_key, new_key=new_key)
        is_flat = not any(isinstance(cell, dict | list) for row in value for cell in row.values())
        if is_flat and 0 < len({key for row in value for key in row}) <= MAX_COLUMNS:
            return "table", RenderOptions()
    return "json", RenderOptions()
