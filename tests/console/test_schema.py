"""A new install creates its tables from the models, and an upgraded one by migrations. Both get the same schema."""

import json
import subprocess
import sys

import pytest
from django.core.management import call_command

from harness.install import Install
from harness.prerequisites import ROOT

pytestmark = [pytest.mark.both_databases, pytest.mark.timeout(400)]

# Generated constraint names depend on the names that a table and its columns had at the time, so names are omitted.
SCHEMA_SCRIPT = """
import json, sys, django
django.setup()
from django.core.management import call_command
from django.db import connection
from console.operations.startup import prepare_database

if sys.argv[1] == "migrations":
    call_command("createcachetable")
    call_command("migrate", verbosity=0, skip_checks=True)
prepare_database()
introspection, schema = connection.introspection, []
with connection.cursor() as cursor:
    for table in introspection.table_names(cursor):
        for column in introspection.get_table_description(cursor, table):
            schema.append(repr((table, column.name, column.type_code, column.null_ok)))
        for constraint in introspection.get_constraints(cursor, table).values():
            keys = ("columns", "primary_key", "unique", "foreign_key", "check", "index")
            schema.append(repr((table, *(constraint[key] for key in keys))))
    cursor.execute("SELECT app, name FROM django_migrations")
    schema += map(repr, cursor.fetchall())
print(json.dumps(schema))
"""


def read_schema(directory, source):
    with Install.create(directory / source) as install:
        command = [sys.executable, "-c", SCHEMA_SCRIPT, source]
        return set(json.loads(subprocess.check_output(command, cwd=ROOT, env=install.env)))


def test_models_and_migrations_give_the_same_schema(tmp_path):
    from_models, from_migrations = read_schema(tmp_path, "models"), read_schema(tmp_path, "migrations")

    assert any(entry.startswith("('calls_call', 'deduplication_key'") for entry in from_models)
    # Django's migrations and models disagree on the id type of this table, which the product does not use.
    assert (
        sorted(entry for entry in from_models ^ from_migrations if "'auth_group_permissions', 'id'" not in entry) == []
    )


def test_every_model_change_has_a_migration():
    call_command("makemigrations", check_changes=True, dry_run=True, skip_checks=True)
