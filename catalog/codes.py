"""Tool codes, globs over them, and MCP names."""

import fnmatch
import hashlib
import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence

MAX_MCP_NAME_LENGTH = 48
RESERVED_MCP_PREFIX = "countersign_"


def normalize_code(code: str) -> str:
    """Strip whitespace and convert `server/name` to `server.name`."""
    return code.strip().replace("/", ".", 1)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def sanitize_code_segment(name: str) -> str:
    """Convert an upstream `name` to a valid segment of a tool code."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name.strip())[:120] or "_"


def build_mcp_name(code: str, used_names: Container[str]) -> str:
    """Return `code` with underscores for dots. If that is too long or in `used_names`, truncate it and add a hash."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", code)
    if name.startswith(RESERVED_MCP_PREFIX):
        name = f"app_{name}"
    stem, seed = name[: MAX_MCP_NAME_LENGTH - 7], code
    while len(name) > MAX_MCP_NAME_LENGTH or name in used_names:
        seed = hashlib.sha256(seed.encode()).hexdigest()
        name = f"{stem}_{seed[:6]}"
    return name


class CodeMatcher:
    """Matches codes against exact codes and globs. An empty matcher matches nothing."""

    def __init__(self, patterns: Iterable[str]) -> None:
        unique_patterns = set(patterns)
        self.globs = {
            pattern: re.compile(fnmatch.translate(pattern)) for pattern in unique_patterns if is_glob(pattern)
        }
        self.exact = unique_patterns - self.globs.keys()

    def __contains__(self, code: object) -> bool:
        return code in self.exact or any(glob.match(str(code)) for glob in self.globs.values())

    def select_matches(self, sorted_codes: Sequence[str]) -> set[str]:
        """Return the matching items of `sorted_codes`, bisecting on the literal prefix of each pattern."""
        matches: set[str] = set()
        for pattern in (*self.exact, *self.globs):
            prefix = re.split(r"[*?]", pattern, maxsplit=1)[0]
            start = bisect_left(sorted_codes, prefix)
            if glob := self.globs.get(pattern):
                matches.update(
                    filter(glob.match, sorted_codes[start : bisect_left(sorted_codes, prefix + "\U0010ffff")])
                )
            elif start < len(sorted_codes) and sorted_codes[start] == pattern:
                matches.add(pattern)
        return matches
