"""Validation and masking of server addresses and commands, which may contain secrets."""

import re
from collections.abc import Sequence

from core.exceptions import UserFacingError

REDACTED = "***"
_VARIABLE = re.compile(r"\$\{(?:env:)?[^}:]+\}")
_VARIABLE_WITH_DEFAULT = re.compile(r"(\$\{(?:env:)?[^}:]+):-[^}]*\}")
_ORIGIN_AND_REST = re.compile(r"((?:[A-Za-z]+://)?[^/?#]*)(.*)", re.DOTALL)


def mask_address(address: str) -> str:
    """Return the scheme, host and port of `address`, followed by `/***` if it has a path, query or fragment."""
    origin, rest = _ORIGIN_AND_REST.findall(_remove_defaults(address))[0]
    return f"{origin}{rest}" if rest in ("", "/") else f"{origin}/{REDACTED}"


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """Replace each argument with `***`. Any text could be a secret, so only a bare `${NAME}` is kept."""
    return [argument if _VARIABLE.fullmatch(argument) else REDACTED for argument in map(_remove_defaults, arguments)]


def check_not_redacted(values: Sequence[str]) -> None:
    if any(REDACTED in value for value in values):
        raise UserFacingError(
            f"{REDACTED} stands for a hidden value, which is kept only while the address or command is unchanged "
            "and not public. Enter the whole address or command again.",
            code="redacted_value_submitted",
        )


def check_base_url(address: str) -> None:
    """Reject a query or fragment in `address`, because each tool's path is appended to it."""
    if "?" in address or "#" in address:
        raise UserFacingError(
            "An app's address takes no query and no fragment. Give a key as a header or a credential.",
            code="invalid_base_url",
        )


def _remove_defaults(text: str) -> str:
    return _VARIABLE_WITH_DEFAULT.sub(r"\1}", text)
