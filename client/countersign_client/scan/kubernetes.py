"""Reader of Kubernetes CronJobs, as manifests or as the output of `kubectl get`."""

import re
from typing import Any

from countersign_client.scan.documents import get_line_index, get_list, get_value, load_documents
from countersign_client.scan.expressions import KUBERNETES, normalize_expression
from countersign_client.scan.report import (
    ScanError,
    ScanResult,
    ScheduleEntry,
    find_wrapper_codes,
    validate_code,
    validate_timezone,
)

CODE_KEY = "countersign/code"
# kubectl reads YAML 1.1, in which these words are booleans.
BOOLEAN_WORDS = {"yes": True, "y": True, "on": True, "no": False, "n": False, "off": False}


def read_cronjobs(text: str, filename: str, *, timezone: str) -> ScanResult:
    """`timezone` is kube-controller-manager's, which applies to a CronJob without `spec.timeZone`."""
    result = ScanResult()
    for document, line_offset in load_documents(text, filename, result):
        kind = get_value(document, "kind")
        if not isinstance(document, dict | list) or (kind is None and get_value(document, "spec")):
            result.errors.append(f"{filename}:{line_offset + 1}: expected a Kubernetes object with a kind")
            continue
        resources = document if isinstance(document, list) else get_list(document, "items") or [document]
        for resource in resources:
            # The API server omits the kind of a CronJobList's items.
            resource_kind = get_value(resource, "kind") or ("CronJob" if kind == "CronJobList" else None)
            if resource_kind != "CronJob" and not _is_misspelled_cronjob(resource):
                continue
            line_index = get_line_index(get_value(resource, "spec"), "schedule")
            line = "" if line_index is None else f":{line_offset + line_index + 1}"
            names = (get_value(resource, "metadata", key) for key in ("namespace", "name"))
            location = f"{filename}{line} ({'/'.join(name for name in names if isinstance(name, str))})"
            with result.collect_error(location):
                if resource_kind != "CronJob":
                    raise ScanError(f"kind is {resource_kind!r}, expected 'CronJob'")
                result.entries += _read_cronjob(resource, location, timezone)
    return result


def _is_misspelled_cronjob(resource: Any) -> bool:
    # Custom resources have schedules too, but in API groups of their own.
    is_batch_group = str(get_value(resource, "apiVersion") or "batch/").startswith("batch/")
    return is_batch_group and get_value(resource, "spec", "schedule") is not None


def _read_cronjob(cronjob: Any, location: str, default_timezone: str) -> list[ScheduleEntry]:
    expression = get_value(cronjob, "spec", "schedule")
    if not isinstance(expression, str):
        raise ScanError("spec.schedule must be a string")
    expression = fields = " ".join(expression.split())
    timezone = get_value(cronjob, "spec", "timeZone")
    if prefix := re.fullmatch(r"(?:CRON_)?TZ=(\S+) (.*)", expression):
        timezone, fields = prefix.groups()
    timezone = validate_timezone(default_timezone if timezone is None else timezone)
    suspend = get_value(cronjob, "spec", "suspend")
    suspend = BOOLEAN_WORDS.get(str(suspend).lower(), suspend)
    if suspend not in (None, True, False):
        raise ScanError("spec.suspend must be true or false")
    schedule = normalize_expression(fields, KUBERNETES)
    return [
        ScheduleEntry(code, schedule, timezone, bool(suspend), location, expression) for code in _get_codes(cronjob)
    ]


def _get_codes(cronjob: Any) -> list[str]:
    for section in ("annotations", "labels"):
        if (code := get_value(cronjob, "metadata", section, CODE_KEY)) is not None:
            return [validate_code(code)]
    commands = [
        " ".join(word for word in get_list(container, "command") + get_list(container, "args") if isinstance(word, str))
        for container in get_list(cronjob, "spec", "jobTemplate", "spec", "template", "spec", "containers")
    ]
    return find_wrapper_codes("\n".join(commands)) or [validate_code(get_value(cronjob, "metadata", "name"))]
