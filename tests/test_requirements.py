"""Every imported package is declared, and requirements.lock satisfies the declarations."""

import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.prerequisites import ROOT

pytestmark = pytest.mark.unit

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PRODUCT_PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
DEVELOPMENT_PACKAGES = ["benchmarks", "harness", "tests"]
IMPORT_STATEMENT = re.compile(r"(?m)^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?: +#.*)?$)")
MULTILINE_STRING = re.compile(r'(?s)""".*?"""')  # can contain the source code of another program

get_distributions_by_module = cache(packages_distributions)


def read_requirements(*file_names):
    lines = (line.partition("#")[0].strip() for name in file_names for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line and not line.startswith("-r ")]


def find_undeclared_imports(packages, requirements):
    """Map each third-party module that `packages` import and `requirements` omit to one file that imports it."""
    declared_names = {canonicalize_name(requirement.name) for requirement in requirements}
    local_names = {path.parent.name for pattern in ("*/__init__.py", "*/*/__init__.py") for path in ROOT.glob(pattern)}
    importers = {
        match[1] or match[2]: str(path.relative_to(ROOT))
        for package in packages
        for path in (ROOT / package).rglob("*.py")
        if "node_modules" not in path.parts
        for match in IMPORT_STATEMENT.finditer(MULTILINE_STRING.sub("", path.read_text()))
    }
    distributions = get_distributions_by_module()
    return {
        module: path
        for module, path in importers.items()
        if module not in sys.stdlib_module_names
        and (module in distributions or module not in local_names)
        and declared_names.isdisjoint(map(canonicalize_name, distributions.get(module, [])))
    }


def test_the_product_imports_only_runtime_requirements():
    assert find_undeclared_imports(PRODUCT_PACKAGES, read_requirements("requirements.txt")) == {}


def test_development_code_imports_only_declared_packages():
    requirements = read_requirements("requirements.txt", "requirements-dev.txt")

    assert find_undeclared_imports(DEVELOPMENT_PACKAGES, requirements) == {}


def test_an_omitted_requirement_is_detected():
    requirements = [item for item in read_requirements("requirements.txt") if item.name != "httpcore2"]

    assert list(find_undeclared_imports(["core"], requirements)) == ["httpcore2"]


def test_the_lock_satisfies_every_requirement():
    pins = [(canonicalize_name(pin.name), *pin.specifier) for pin in read_requirements("requirements.lock")]

    for requirement in read_requirements("requirements.txt", "requirements-dev.txt"):
        versions = [specifier.version for name, specifier in pins if name == canonicalize_name(requirement.name)]
        assert versions and all(map(requirement.specifier.contains, versions)), f"run `make lock`: {requirement}"


def test_the_lock_has_only_exact_versions_and_no_url_or_path():
    lines = (ROOT / "requirements.lock").read_text().splitlines()

    assert [line for line in lines if not re.fullmatch(r"#[^/]*|[\w.-]+==[\w.]+( ; [^/]+)?", line)] == []
