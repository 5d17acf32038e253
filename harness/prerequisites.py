"""Skipping a test whose program or data is absent. With REQUIRE_PROGRAMS set, a missing program fails it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def require_present(value, reason):
    if not value:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(reason)
    return value


def require_program(name):
    """Return the path of `name` in the virtual environment, tests/node_modules, PostgreSQL's directory or PATH."""
    directories = [
        Path(sys.executable).parent,
        ROOT / "tests/node_modules/.bin",
        *Path("/usr/lib/postgresql").glob("*/bin"),
    ]
    path = shutil.which(name, path=os.pathsep.join([*map(str, directories), os.environ["PATH"]]))
    return require_present(path, f"{name} is not installed")


def require_real_data(name):
    """Return the path of the public data set `name` in the REAL_DATA directory, or skip the test."""
    directory = os.environ.get("REAL_DATA")
    if not directory or not Path(directory, name).exists():
        pytest.skip(f"set REAL_DATA to a directory that has the public data set {name}")
    return Path(directory, name)
