"""`shell.matches`: compare every command of a bash pipeline or list with word patterns."""

import re
import shlex
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_COMMAND_LENGTH = 16_384

# Quoted text, escapes and characters that bash never expands. A leading `=` is an expansion in zsh, and `!` is one in
# an interactive shell. Groups are atomic because Python 3.11.4 and earlier mismatch possessive groups.
_LITERAL_WORD = (
    r"(?!=)(?>(?:[\w@%+=:,./^-]|(?<=[\w^])~|(?<=\w)\#|\\[!-~ ]"
    r"""|'[^']*+'|"(?>(?:[^"\\$`!]|\\["\\]|\\(?=[\w.|()]))*)")+)"""
)
_WORD = re.compile(_LITERAL_WORD)
_LITERAL_SCRIPT = re.compile(rf"(?>(?:{_LITERAL_WORD}|[ \t\n;|&])+)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ASSIGNMENT = re.compile(r"\w+\+?=")
_CONTAINER_TYPES = {"program", "list", "pipeline"}
_OPERATOR_TYPES = {"&&", "||", "|", ";"}
# Reserved words, and builtins that assign variables or evaluate their arguments even when those are quoted.
_EVALUATING_COMMAND = re.compile(
    r"""[.\[]|alias|bind|builtin|case|command|compgen|complete|coproc|declare|do|done|elif|else|enable|esac|eval|exec
    |export|fc|fi|for|function|getopts|hash|if|in|jobs|let|local|mapfile|read|readarray|readonly|select|set|shopt|source
    |then|time|trap|typeset|unset|until|wait|while""",
    re.VERBOSE,
)


def matches_patterns(command: str, patterns: Sequence[str]) -> bool:
    """Return whether every command in `command` equals a pattern. A trailing `*` allows any further words."""
    commands = parse_commands(command)
    return bool(commands) and all(any(_matches_pattern(words, pattern) for pattern in patterns) for words in commands)


def parse_commands(script: str) -> list[list[str]]:
    """Return the words of each command, or an empty list unless `script` has only literal words and operators."""
    # Checking the characters first also keeps hostile input away from the parser's slow error recovery.
    if len(script) > MAX_COMMAND_LENGTH or _CONTROL_CHARACTER.search(script) or not _LITERAL_SCRIPT.fullmatch(script):
        return []
    from tree_sitter import Parser

    source = script.encode()
    root = Parser(_load_grammar()).parse(source).root_node
    if root.has_error:
        return []
    commands: list[list[str]] = []
    stack, offset = [root], 0
    while stack:
        node = stack.pop()
        if node.type in _CONTAINER_TYPES:
            stack += reversed(node.children)
            continue
        if source[offset : node.start_byte].strip(b" \t\n"):
            return []
        offset = node.end_byte
        if node.type == "command" and (words := _read_words(node, source)):
            commands.append(words)
        elif node.type not in _OPERATOR_TYPES:
            return []
    return [] if source[offset:].strip(b" \t\n") else commands


@cache
def _load_grammar() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def _read_words(command: "Node", source: bytes) -> list[str]:
    # The grammar's word boundaries differ from bash's around escapes and newlines, so they are not used.
    text = source[command.start_byte : command.end_byte].decode()
    if _WORD.sub("", text).strip(" \t") or _ASSIGNMENT.match(text):
        return []
    words = shlex.split(text)
    if not words or _EVALUATING_COMMAND.fullmatch(words[0]):
        return []
    # `-v` takes a variable name, in whose subscript bash runs command substitutions.
    return [] if words[0] in ("printf", "test") and any(word.startswith("-v") for word in words) else words


def _matches_pattern(words: list[str], pattern: str) -> bool:
    expected, allows_more = _parse_pattern(pattern)
    return tuple(words[: len(expected)] if allows_more else words) == expected


@lru_cache(maxsize=1024)
def _parse_pattern(pattern: str) -> tuple[tuple[str, ...], bool]:
    """Return the pattern's words and whether it ends in an unquoted `*`. An invalid pattern matches nothing."""
    if len(pattern) > MAX_COMMAND_LENGTH:
        return (), False
    try:
        words = tuple(shlex.split(pattern))
    except ValueError:
        return (), False
    return (words[:-1], True) if words[-1:] == ("*",) and pattern.split()[-1] == "*" else (words, False)
