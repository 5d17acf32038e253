import pytest
from cel_expr_python import cel

from policies.functions import build_extension

pytestmark = pytest.mark.unit

ENVIRONMENT = cel.NewEnv(variables={"value": cel.Type.DYN}, extensions=[build_extension()])
CASES = {
    "sql.isReadOnly(value)": (["SELECT 1"], ["SELECT 1; DELETE FROM customers", ["SELECT 1"]]),
    "shell.matches(value, ['ls *'])": (["ls -l"], ["ls; other"]),
    "shell.matches('ls', value)": ([["ls"]], [[], [1], "ls"]),
    "path.within(value, '/srv/docs/')": (
        ["/srv/docs", "/srv/docs/a.md", "/srv//docs/a/../b"],
        ["/srv/docs/../src", "/srv/docs2", "docs/a", "/srv/docs/..\\src", "/srv/docs/%2e%2e/src", "/srv/docs/.. "],
    ),
    "email.inDomains(value, ['example.com', '*.example.org'])": (
        ["A@Example.com", '"Doe, Jo" <jo@example.com>; b@eu.example.org', ["a@example.com", "b@example.com"]],
        [
            "a@example.com, b@other.test",
            "a@eu.example.com",
            "a@example.org",
            [],
            ["a@example.com", 1],
            ["a@example.com", "b"],
        ],
    ),
    "url.inHosts(value, ['example.com', 'localhost:8000'])": (
        ["https://EXAMPLE.com/a?b#c", "http://localhost:8000", ["http://example.com"]],
        [
            "https://example.com@other.test",
            "http://localhost",
            "file://example.com/a",
            "https://example.com/,http://other.test",
        ],
    ),
}


@pytest.mark.parametrize("source", CASES)
def test_function_is_true_only_for_matching_values(source):
    expression = ENVIRONMENT.compile(source)
    matching, other = CASES[source]
    values = [*matching, *other, "", 1, None, {}, "a" * 2**20]
    assert [value for value in values if expression.eval(data={"value": value}).value() is True] == matching


def test_wrong_argument_type_is_refused_at_compile_time():
    with pytest.raises(RuntimeError, match="no matching overload"):
        ENVIRONMENT.compile("shell.matches('ls', 'ls')")
