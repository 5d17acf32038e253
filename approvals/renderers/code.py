"""Plain text, JSON and syntax highlighting.

The patterns here never backtrack. Pygments' lexers do, and a running match cannot be interrupted.
"""

import json
import re
from functools import cache

from approvals.renderers.context import RenderContext, StyleRange, require_string

HASH_COMMENT = r"(?<!\S)#[^\n]*+"
BLOCK_COMMENT = r"/\*.*?(?:\*/|\Z)"
DOUBLE_QUOTED = r'"(?:[^"\\\n]|\\.)*+"?'
QUOTED = DOUBLE_QUOTED + r"|(?<!\w)'(?:[^'\\\n]|\\.)*+'?"
# Each syntax has a comment pattern, a string pattern and its keywords.
SYNTAXES = {
    "python": (
        r"#[^\n]*+",
        r'""".*?(?:"""|\Z)|' + r"'''.*?(?:'''|\Z)|'(?:[^'\\\n]|\\.)*+'?|" + DOUBLE_QUOTED,
        "and as assert async await break class continue def del elif else except False finally for from global if "
        "import in is lambda None not or pass raise return True try while with yield",
    ),
    "c": (
        rf"//[^\n]*+|{BLOCK_COMMENT}",
        QUOTED + r"|`(?:[^`\\]|\\.)*+`?",
        "async await break case catch class const continue default defer do else enum export extends false finally "
        "fn for from func function if impl import interface let match new nil null package private pub public return "
        "static struct switch this throw true try type use var void while",
    ),
    "ruby": (HASH_COMMENT, QUOTED, "begin class def do else elsif end false if module nil rescue return true unless"),
    "shell": (
        HASH_COMMENT,
        r"""(?<!\\)(?:"(?:[^"\\]|\\.)*+"?|'[^']*+'?)""",
        "case do done elif else esac eval exec export fi for function if in sudo then until while",
    ),
    "sql": (
        rf"--[^\n]*+|{BLOCK_COMMENT}",
        r"""'[^']*+'?|"[^"]*+"?""",
        "add all alter and as begin by case commit create delete distinct drop else end exists from grant group "
        "having in index insert into is join left like limit merge not null on or order returning revoke select set "
        "table then truncate union update using values view when where with",
    ),
    "json": ("(?!)", DOUBLE_QUOTED, "true false null"),
    "config": (HASH_COMMENT, QUOTED, "true false null"),
    "css": (BLOCK_COMMENT, QUOTED, "important import media"),
    "markup": (r"<!--.*?(?:-->|\Z)", DOUBLE_QUOTED, ""),
}
EXTRA_PATTERNS = {
    "shell": r"|(?P<operator>[|&;<>`]++|\$\()|(?P<name>\$\{?\w++\}?)",
    "markup": r"|(?P<name></?[\w:-]++)",
}
SYNTAX_ALIASES = {
    "python": "py pyi",
    "c": "h cc cpp hpp cs csharp go java js javascript jsx mjs cjs ts typescript tsx kt kotlin php rs rust swift",
    "ruby": "rb",
    "shell": "sh bash zsh dockerfile makefile",
    "config": "yaml yml toml ini cfg conf env tf",
    "css": "scss",
    "markup": "html htm xml svg vue",
}
SYNTAX_BY_ALIAS = {alias: name for name in SYNTAXES for alias in (name, *SYNTAX_ALIASES.get(name, "").split())}


def find_syntax(language_or_file_name: str) -> str | None:
    return SYNTAX_BY_ALIAS.get(language_or_file_name.lower().rpartition("/")[2].rpartition(".")[2])


@cache
def _compile_syntax(syntax: str) -> re.Pattern[str]:
    comment, string, keywords = SYNTAXES[syntax]
    return re.compile(
        rf"(?P<comment>{comment})|(?P<string>{string})|(?P<number>\b\d[\w.]*+)"
        rf"|(?P<keyword>\b(?:{'|'.join(keywords.split()) or '(?!)'})\b){EXTRA_PATTERNS.get(syntax, '')}",
        re.DOTALL | (re.IGNORECASE if syntax == "sql" else 0),
    )


def highlight_code(text: str, syntax: str | None, context: RenderContext) -> str:
    matches = _compile_syntax(syntax).finditer(text, 0, max(context.remaining_bytes, 0)) if syntax else ()
    return context.format_block(text, [StyleRange(*match.span(), match.lastgroup or "") for match in matches])


def serialize_compactly(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def render_text(value: object, context: RenderContext) -> str:
    if not isinstance(value, str):
        return render_json(value, context)
    return f'<div class="text">{context.format_text(value)}</div>'


def render_json(value: object, context: RenderContext) -> str:
    # Indentation uses the slow pure-Python encoder and multiplies the size by the depth, so it is only for values
    # that fit in the budget.
    text = serialize_compactly(value)
    if len(text) <= context.remaining_bytes:
        chunks, length = [], 0
        for chunk in json.JSONEncoder(ensure_ascii=False, indent=2, default=str).iterencode(value):
            chunks.append(chunk)
            length += len(chunk)
            if length > context.remaining_bytes:
                break
        else:
            text = "".join(chunks)
    return highlight_code(text, "json", context)


def render_code(value: object, context: RenderContext) -> str:
    syntax = find_syntax(context.options.language or context.options.file_name)
    return highlight_code(require_string(value), syntax, context)


def render_shell(value: object, context: RenderContext) -> str:
    """Render a command line. An argument vector is shown as JSON, which keeps the argument boundaries."""
    if isinstance(value, list):
        return render_json(value, context)
    return highlight_code(require_string(value), "shell", context)
