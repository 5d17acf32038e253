import json
import socket

import pytest
from countersign_client.scan.crontab import read_crontab
from countersign_client.scan.expressions import CRON, GITHUB_ACTIONS, KUBERNETES, normalize_expression
from countersign_client.scan.github_actions import read_workflow
from countersign_client.scan.host import get_host_timezone
from countersign_client.scan.kubernetes import read_cronjobs
from countersign_client.scan.report import ScanError

CRONTAB = """\
API_KEY = hunter2
5 13 * * mon-fri /usr/bin/countersign-client run --url 'https://host/hunter2' digest -- job --key hunter2
CRON_TZ="Asia/Tokyo"
# countersign: backup
@daily backup hunter2
@reboot countersign-client run boot -- job
0 1 * * * unrelated
"""
CRONJOBS = """\
kind: CronJob
metadata: {name: digest, namespace: agents}
spec:
  schedule: "5 13 ? * MON"
  timeZone: Europe/Berlin
  suspend: true
---
kind: CronJob
metadata:
  name: other
  annotations: {countersign/code: backup}
spec:
  schedule: "@daily"
"""
WORKFLOW = """\
name: Weekly digest
on:
  schedule:
    - cron: "5 13 * * 1" # countersign: monday
      timezone: Europe/Berlin
    - cron: "0 2 * * *"
    - cron: "0 3 * * *"
jobs:
  backup:
    if: github.event.schedule == '0 2 * * *'
    steps:
      - run: countersign-client run backup -- job
"""


def summarize_entries(result):
    return [(entry.code, entry.schedule, entry.timezone, entry.suspended, entry.location) for entry in result.entries]


@pytest.mark.parametrize(
    ("dialect", "expression", "expected"),
    [
        (CRON, "05 0 */2 Jan 7", "5 0 */2 1 7"),
        (KUBERNETES, "0 0 */2 * 1", "0 0 1-31/2 * 1"),
        (KUBERNETES, "0 0 1 * */2", "0 0 1 * 0-6/2"),
        (KUBERNETES, "0 0 */2 * ?", "0 0 */2 * *"),
        (KUBERNETES, "0 0 1,* * 1/2", "0 0 * * 1-6/2"),
        (GITHUB_ACTIONS, "20/15 * * * SUN", "20-59/15 * * * 0"),
    ],
)
def test_expression_is_normalized(dialect, expression, expected):
    assert normalize_expression(expression, dialect) == expected


@pytest.mark.parametrize(
    ("dialect", "expression"),
    [
        *[
            (CRON, text)
            for text in ("0 0 ? * 1", "5/10 * * * *", "*/0 * * * *", "0 0 L * *", "0 0 30 2 *", "~ * * * *")
        ],
        *[(KUBERNETES, text) for text in ("0 0 * * 7", "@every 1h", "0 0 0 * * *", "0 5-1 * * *", "")],
        (GITHUB_ACTIONS, "@daily"),
    ],
)
def test_expression_outside_the_dialect_is_rejected(dialect, expression):
    with pytest.raises(ScanError):
        normalize_expression(expression, dialect)


@pytest.mark.parametrize(("daemon", "expected_timezone"), [("debian", "UTC"), ("cronie", "Asia/Tokyo")])
def test_only_cronie_honours_cron_tz(daemon, expected_timezone):
    result = read_crontab(CRONTAB, "f", is_system=False, daemon=daemon, timezone="UTC")
    assert result.errors == []
    assert summarize_entries(result) == [
        ("digest", "5 13 * * 1-5", "UTC", False, "f:2"),
        ("backup", "0 0 * * *", expected_timezone, False, "f:5"),
    ]


def test_debian_crontab_without_final_newline_is_suspended():
    result = read_crontab(CRONTAB.rstrip(), "f", is_system=False, daemon="debian", timezone="UTC")
    assert [entry.suspended for entry in result.entries] == [True, True]


def test_host_timezone_ignores_the_tz_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    (tmp_path / "localtime").symlink_to("../usr/share/zoneinfo/Europe/Berlin")
    assert get_host_timezone(tmp_path) == "Europe/Berlin"


def test_documents_after_an_invalid_document_are_read():
    result = read_cronjobs("a: b: c\n---\n" + CRONJOBS, "f", timezone="UTC")
    assert [error.split(": ")[0] for error in result.errors] == ["f:1"]
    assert summarize_entries(result) == [
        ("digest", "5 13 * * 1", "Europe/Berlin", True, "f:6 (agents/digest)"),
        ("backup", "0 0 * * *", "UTC", False, "f:15 (other)"),
    ]


def test_kubectl_json_is_read():
    pod = {"containers": [{"command": ["countersign-client"], "args": ["run", "digest", "--", "job"]}]}
    spec = {"schedule": "CRON_TZ=Asia/Tokyo 0 9 * * *", "jobTemplate": {"spec": {"template": {"spec": pod}}}}
    text = json.dumps({"kind": "List", "items": [{"kind": "CronJob", "metadata": {"name": "x"}, "spec": spec}]})
    result = read_cronjobs(text, "f", timezone="UTC")
    assert summarize_entries(result) == [("digest", "0 9 * * *", "Asia/Tokyo", False, "f (x)")]


def test_workflow_entries_are_linked_by_comment_step_and_name():
    assert summarize_entries(read_workflow(WORKFLOW, "f")) == [
        ("monday", "5 13 * * 1", "Europe/Berlin", False, "f:4"),
        ("backup", "0 2 * * *", "UTC", False, "f:6"),
        ("weekly-digest", "0 3 * * *", "UTC", False, "f:7"),
    ]


def test_report_omits_commands_and_is_incomplete_after_an_error(run_client, fake_server, tmp_path):
    directory = tmp_path / "cron.d"
    directory.mkdir()
    for name in ("jobs", "jobs.dpkg-old"):
        (directory / name).write_text(
            "KEY=hunter2\n0 0 * * * hunter2\n@daily root countersign-client run a -- hunter2\n"
        )
    process = run_client("scan", "crontab", "cron.d", "--daemon", "debian", "--timezone", "UTC")
    assert process.returncode == 1
    assert "error: cron.d/jobs:2:" in process.stderr
    (request,) = fake_server.requests
    assert request.path == "/api/v1/external-schedules/scans"
    entry = {"code": "a", "schedule": "0 0 * * *", "timezone": "UTC", "suspended": False, "location": "cron.d/jobs:3"}
    assert request.body == {
        "source": f"crontab:{socket.gethostname()}:{directory}",
        "scheduler": "cron",
        "complete": False,
        "entries": [entry | {"expression": "@daily"}],
    }


@pytest.mark.parametrize(
    ("stdin", "is_complete"), [("", False), ("NAME SCHEDULE\nx 0 0 1 1 1", False), ('{"kind":"List","items":[]}', True)]
)
def test_only_an_empty_list_reports_that_no_cronjob_exists(run_client, fake_server, stdin, is_complete):
    report = json.loads(run_client("scan", "kubernetes", "-", "--source", "prod", "--dry-run", stdin=stdin).stdout)
    assert (report["source"], report["complete"], report["entries"]) == ("kubernetes:prod", is_complete, [])
    assert fake_server.requests == []


def test_rejected_report_fails_the_scan(run_client, fake_server):
    fake_server.statuses = [401]
    process = run_client("scan", "github-actions", "-", "--source", "repository", stdin=WORKFLOW)
    assert (process.returncode, "HTTP 401" in process.stderr) == (1, True)


def test_crontab_with_cr_line_endings_is_an_error():
    result = read_crontab(CRONTAB.replace("\n", "\r"), "f", is_system=False, daemon="cronie", timezone="UTC")
    assert [error.split(": ")[0] for error in result.errors] == ["f:1"]


def test_misspelled_kind_is_an_error_and_a_custom_resource_is_skipped():
    text = CRONJOBS.replace("CronJob", "cronjob", 1).replace("CronJob", "Schedule\napiVersion: velero.io/v1")
    result = read_cronjobs(text, "f", timezone="UTC")
    assert (result.entries, [error.split(": ")[0] for error in result.errors]) == ([], ["f:4 (agents/digest)"])


@pytest.mark.parametrize("name", ["R\u00e9sum\u00e9 job", "Re\u0301sume\u0301 job"])
def test_accents_are_removed_from_a_workflow_name(name):
    assert read_workflow(WORKFLOW.replace("Weekly digest", name), "f").entries[-1].code == "resume-job"


@pytest.mark.parametrize(("scheduler", "is_complete"), [("crontab", True), ("kubernetes", False)])
def test_empty_file_is_valid_only_as_a_crontab(run_client, tmp_path, scheduler, is_complete):
    (tmp_path / "empty").touch()
    process = run_client("scan", scheduler, "empty", "--timezone", "UTC", "--dry-run")
    assert json.loads(process.stdout)["complete"] is is_complete
