"""Parsing environment variables. An invalid value stops the process with a message that names it."""

import re
from typing import Any, TypeVar
from urllib.parse import urlsplit

Number = TypeVar("Number", int, float)

MIN_KEY_LENGTH = 50


class InvalidSettingError(SystemExit):
    """Exits with only its message. Django would suppress or wrap any other exception raised by the settings."""


def parse_url(text: str) -> str:
    parts = urlsplit(text.strip().lower().rstrip("/"))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.path or parts.query or parts.username:
        raise InvalidSettingError(
            f"COUNTERSIGN_URL is {text!r}. It should look like https://countersign.example.com, with no path."
        )
    if parts.scheme == "http" and parts.hostname not in ("127.0.0.1", "localhost", "::1"):
        raise InvalidSettingError(
            f"COUNTERSIGN_URL is {text!r}. Beyond this host it has to be https, since it carries tokens."
        )
    return parts.geturl().removesuffix(":443" if parts.scheme == "https" else ":80")


def parse_secret_keys(keys: list[str]) -> list[str]:
    stripped = [key.strip() for key in keys]
    if any(len(key) < MIN_KEY_LENGTH for key in stripped):
        raise InvalidSettingError(
            f"Each of COUNTERSIGN_SECRET_KEYS needs at least {MIN_KEY_LENGTH} random characters. "
            "`openssl rand -hex 32` makes one."
        )
    return stripped


def read_number(env: Any, name: str, default: Number) -> Number:
    text = env.str(name, "").strip() or str(default)
    try:
        if (value := type(default)(text)) > 0:
            return value
    except ValueError:
        pass
    raise InvalidSettingError(f"{name} is {text!r}. It should be a number above zero, such as {default}.")


def read_choice(env: Any, name: str, choices: list[str]) -> str:
    """The first choice is the default."""
    value: str = env.str(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise InvalidSettingError(f"{name} is {value!r}. It should be {' or '.join(choices)}.")
    return value


def read_required(env: Any, name: str, required_by: str) -> str:
    if not (value := str(env.str(name, "")).strip()):
        raise InvalidSettingError(f"{name} is not set, and {required_by} needs it.")
    return value


def read_list(env: Any, name: str, default: str = "") -> list[str]:
    return [item.strip() for item in env.str(name, default).split(",") if item.strip()]


def read_addresses(env: Any, name: str) -> list[str]:
    for text in (addresses := read_list(env, name)):
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d{1,5})?(/\S*)?", text, re.IGNORECASE):
            raise InvalidSettingError(
                f"{name} has {text!r}. Each address should look like https://login.internal:8443."
            )
    return addresses
