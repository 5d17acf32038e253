import subprocess
import sys

import pytest

from harness.prerequisites import ROOT


def run_checked(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5000:]
    return result.stdout


def create_virtualenv(directory, requirement, python=sys.executable):
    """Create a virtual environment in `directory`, install `requirement`, and return its bin directory."""
    run_checked(python, "-m", "venv", directory)
    run_checked(directory / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", requirement)
    return directory / "bin"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_checked(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", directory, ROOT)
    [wheel_path] = directory.glob("*.whl")
    return wheel_path
