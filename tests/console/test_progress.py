import json
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection

from tests.support.files import BRIEFING

pytestmark = pytest.mark.both_databases


class Terminal(StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("apply {file}", "Trying briefing in a dry run…"),
        ("apply {file} --dry-run", "Comparing with the catalog…"),
        ("allow helpdesk --org acme --yes", "Checking helpdesk…"),
        ("export --org acme", "Writing it as YAML…"),
        ("rotate_keys reencrypt", "second factors: 0 done…"),
        ("backup {file}.tar.gz", "Compressing"),
    ],
)
def test_a_long_command_shows_its_steps_on_a_terminal_and_keeps_them_out_of_its_result(acme, line, step):
    if line.startswith("backup") and connection.vendor != "sqlite":
        pytest.skip("backup is for SQLite")
    acme.path.write_text(json.dumps(acme.file | {"standing_agents": [BRIEFING]}))
    result, terminal = StringIO(), Terminal()

    call_command(*line.format(file=acme.path).split(), stdout=result, stderr=terminal)

    assert step in terminal.getvalue()
    assert result.getvalue() and step not in result.getvalue()
