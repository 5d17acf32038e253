"""`path.within`: a lexical comparison of POSIX paths, which cannot see symbolic links."""

import posixpath
import re
from pathlib import PurePosixPath

MAX_PATH_LENGTH = 4096

# A tool that treats a backslash as a separator, decodes percent escapes or trims whitespace would open another path.
_AMBIGUOUS = re.compile(r"[\x00-\x1f\x7f\\]|%(?:2e|2f|5c|25|00)|/\.\.\s+(?:/|\Z)", re.IGNORECASE)


def is_within(path: str, directory: str) -> bool:
    """Return whether the normalized `path` is `directory` or below it. Both must be absolute."""
    for value in (path, directory):
        if len(value) > MAX_PATH_LENGTH or not value.startswith("/") or _AMBIGUOUS.search(value):
            return False
    return PurePosixPath(posixpath.normpath(path)).is_relative_to(posixpath.normpath(directory))
