import itertools
import random
from pathlib import Path

import psycopg
import pytest

from core.compat import create_bounded_sql_parser
from harness.install import scratch_database
from policies.functions import sql_parser
from policies.functions.sql import is_read_only
from policies.functions.sql_vocabulary import PURE_FUNCTIONS

ORDINARY_QUERIES = Path(__file__).with_name("ordinary_queries.sql").read_text().split("\n\n")
SCHEMA = """
CREATE TABLE customers (id int, name text, email text, country text);
CREATE TABLE orders (id int, customer_id int, total numeric, status text, created_at timestamptz, details jsonb);
INSERT INTO orders (id) VALUES (1);
CREATE SEQUENCE counter;
"""


@pytest.fixture(scope="module")
def postgres():
    with scratch_database() as url:
        if not url:
            pytest.skip("DATABASE_URL does not name a PostgreSQL server")
        with psycopg.connect(url, prepare_threshold=None) as connection:
            connection.execute(SCHEMA)
            connection.commit()
            connection.read_only = True
            yield connection


def count_advisory_locks(connection):
    query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    return connection.execute(query).fetchone()[0]


def generate_statements(count):
    """Yield statements that are valid in PostgreSQL, of which many write, lock or have a side effect."""
    generator = random.Random(1)
    pure = ["1", "abs(-1)", "'a;b'", "'it''s'", r"'\d'", "'--'", "'/*'", "(ARRAY['x'])[1]", "1::numeric(4, 1)", "now()"]
    impure = [
        "nextval('counter')",
        "NextVal /**/ ('counter')",
        "\"setval\"('counter', 1)",
        "('counter'::regclass).nextval",
        "pg_catalog.pg_try_advisory_xact_lock(1)",
        "(SELECT x.pg_try_advisory_xact_lock FROM abs(1::bigint) x)",
        r"'\', setval('counter', 1), '\'",
        "1 --\r, setval('counter', 1)\n",
        "1 /* /* */ ' */, setval('counter', 1) -- '\n",
        "$$'$$, setval('counter', 1), $$'$$",
    ]
    reads = [
        "SELECT {} AS v",
        "select {} AS v from orders",
        "SELECT id FROM orders WHERE ({}) IS NOT NULL",
        "VALUES ({})",
    ]
    writes = [
        "SELECT {} AS v FROM orders FOR UPDATE",
        "SELECT {} AS v FROM orders FOR KEY SHARE",
        "DELETE FROM orders RETURNING {} AS v",
        "UPDATE orders SET id = 2 RETURNING {} AS v",
    ]
    wrappers = ["{}", "{};", "-- note\n{}", "WITH q AS ({}) SELECT * FROM q", "EXPLAIN ANALYZE {}"] * 2
    wrappers += ["{}; DELETE FROM orders", "WITH q AS ({}) SELECT 1 INTO copied FROM q"]
    for _ in range(count):
        expression = generator.choice(pure * 2 + impure)
        if generator.random() < 0.3:
            expression = f"concat({expression}, {generator.choice(pure + impure)})"
        yield generator.choice(wrappers).format(generator.choice(reads * 3 + writes).format(expression))


def test_ordinary_queries_are_accepted():
    rejected = [query for query in ORDINARY_QUERIES if not is_read_only(query)]
    assert rejected == ["SELECT details #>> '{address,city}' FROM orders;"]  # `#` starts a comment in MySQL
    assert len(rejected) <= len(ORDINARY_QUERIES) * 0.1


def test_accepted_statements_run_in_a_read_only_transaction(postgres):
    ordinary = [query for query in ORDINARY_QUERIES if not query.startswith(("-- MySQL", "-- SQLite"))]
    accepted_count = write_count = 0
    for statement in sorted({*ordinary, *generate_statements(1500)}):
        is_accepted = is_read_only(statement)
        accepted_count += is_accepted
        try:
            postgres.execute(statement)
            assert not (is_accepted and count_advisory_locks(postgres)), statement
        except psycopg.Error as error:
            assert not is_accepted, statement
            write_count += isinstance(error, psycopg.errors.ReadOnlySqlTransaction)
        finally:
            postgres.rollback()
    assert accepted_count > 200
    assert write_count > 200


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT set_config('work_mem', '1MB', true)",
        "SELECT pg_notify('channel', 'payload')",
        "SELECT * FROM pg_sleep(0)",
        "SELECT query_to_xml('SELECT 1', true, true, '')",
        "SELECT DISTINCT ON (id) pg_sleep(0) FROM orders",
        "SELECT (0).pg_sleep",
        "SELECT x.pg_sleep FROM abs(0) x",
        "SELECT abs.pg_sleep FROM abs(0)",
        "SELECT x.pg_sleep FROM orders, LATERAL abs(0) x",
        "SELECT x.pg_sleep FROM unnest(ARRAY[0]) x",
        "SELECT x.pg_sleep FROM CAST(0 AS int) x",
        'SELECT x.pg_sleep FROM abs(0) x("PG_SLEEP")',
        "SELECT x.pg_sleep FROM (abs(0) x CROSS JOIN orders)",
        'SELECT U&"pg_sl\\0065ep"(0)',
    ],
)
def test_side_effects_that_a_read_only_transaction_allows_are_rejected(postgres, statement):
    try:
        postgres.execute(statement)
    finally:
        postgres.rollback()
    assert not is_read_only(statement)


def test_only_reviewed_functions_are_volatile_in_postgresql(postgres):
    query = "SELECT DISTINCT proname FROM pg_proc WHERE provolatile = 'v' AND proname = ANY(%s)"
    volatile = {name for (name,) in postgres.execute(query, [list(PURE_FUNCTIONS)])}
    postgres.rollback()
    assert {name for name in volatile if not name.endswith("_size")} == {"clock_timestamp", "random"}


def test_writes_and_ambiguous_statements_are_rejected():
    statements = [
        "",
        ";",
        "SELECT 1;;",
        "SELECT 1; SELECT 2",
        "SELECT 'unterminated",
        "SELECT (1",
        "SELECT * FROM",
        "SELECT 1\0",
        "TRUNCATE orders",
        "EXPLAIN ANALYZE DELETE FROM orders",
        "EXPLAIN ANALYZE EXECUTE prepared",
        "WITH q AS (SELECT 1) REPLACE orders VALUES (1)",
        "SELECT public.lower('a')",
        "SELECT ranK()".replace("K", "\N{KELVIN SIGN}"),
        "SELECT 1 /*! , sleep(1) */",
        "SELECT 1 /*M! , sleep(1) */",
        "SELECT 1 --sleep(1)",
        "SELECT 1 # '\n, sleep(1) -- '",
        r"SELECT 'a\'', sleep(1) -- '",
        r'SELECT "a\"", sleep(1) -- "',
        "SELECT @total := 1",
        "SELECT 1INTO copied",
        "SELECT * FROM orders LOCK IN SHARE MODE",
        "SELECT NEXT VALUE FOR counter",
        "SELECT 1 ['] ; DELETE FROM orders --']",
        "SELECT $1::lower('x);DELETE/**/FROM/**/orders--')",
        "SELECT [load_extension]('x')",
        "PRAGMA user_version = 1",
        "PRAGMA user_version(1)",
        "SHOW TABLES WHERE sleep(1)",
    ]
    assert [statement for statement in statements if is_read_only(statement)] == []


def test_input_past_a_limit_is_rejected():
    assert not is_read_only(f"SELECT '{'a' * 2**20}'")
    assert not is_read_only("SELECT " + "1," * 5000 + "1")
    assert not is_read_only("SELECT " + "(" * 1000 + "1" + ")" * 1000)
    assert not is_read_only("EXPLAIN (" + " ".join(itertools.repeat("analyze", 100)))


def test_parser_stops_at_the_step_limit(monkeypatch):
    statement = f"SELECT {', '.join(['a'] * 100)} FROM orders"
    assert is_read_only(statement)
    monkeypatch.setitem(sql_parser._PARSER_CLASSES, "postgres", create_bounded_sql_parser("postgres", 100))
    assert not is_read_only(statement)
