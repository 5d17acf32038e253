"""Files that arrive through the console or the REST API."""

from collections.abc import Iterable
from typing import Any

from django.core.files.uploadedfile import UploadedFile

from accounts.models import Member
from core.documents import check_file_size, decode_file
from core.exceptions import UserFacingError
from provisioning.apply import apply_from_source
from provisioning.importers.file_kinds import PUBLISHABLE_KINDS, FileKind, detect_file_kind
from provisioning.importers.skill import SKILL_FILE_NAME
from provisioning.importers.sources import UploadSource, read_document
from provisioning.publications import Publisher
from provisioning.publish import publish_file
from provisioning.reports import ChangeReport


def read_uploaded_files(files: Iterable[tuple[str, "UploadedFile[Any]"]]) -> dict[str, str]:
    """Return each file's text by path. Their total size is limited to `MAX_FILE_BYTES`."""
    contents, total_size = {}, 0
    for path, file in files:
        total_size += file.size or 0
        check_file_size("What was sent", total_size)
        if path in contents:
            raise UserFacingError(f"Two of the files are called {path}.", code="duplicate_file_name")
        contents[path] = decode_file(path, file.read())
    return contents


def find_root_file(files: dict[str, str]) -> tuple[str, bool]:
    """Return the name of the file that refers to the other `files`, and whether it is an organization file."""
    if skill_file := next((name for name in files if name.lower().endswith(".md")), None):
        return SKILL_FILE_NAME if SKILL_FILE_NAME in files else skill_file, False
    upload = UploadSource(files)
    names_by_kind = {detect_file_kind(read_document(upload, name)): name for name in reversed(files)}
    order = (FileKind.ORGANIZATION, *PUBLISHABLE_KINDS)
    return next((names_by_kind[kind] for kind in order if kind in names_by_kind), next(iter(files))), order[
        0
    ] in names_by_kind


def publish_upload(
    by: Member,
    files: dict[str, str],
    name: str,
    *,
    server: str = "",
    address: str = "",
    dry_run: bool,
    expect: str = "",
) -> ChangeReport:
    publisher = Publisher(by.org.slug, by, dry_run, expect)
    changes = publish_file(publisher, UploadSource(files), name, server=server, address=address)
    return ChangeReport.from_change_set(changes, dry_run=dry_run)


def apply_upload(by: Member, files: dict[str, str], name: str, *, dry_run: bool, expect: str = "") -> ChangeReport:
    changes = apply_from_source(UploadSource(files), name, by=by, dry_run=dry_run, expect=expect)
    return ChangeReport.from_change_set(changes, dry_run=dry_run)
