"""Backing up an embedded install, and restoring it to SQLite or to PostgreSQL."""

import io
import shutil
import sqlite3
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction

from accounts.models import Organization, User
from calls.ledger import transition_call
from calls.models import Call, CallState
from console.models import KeyCheck
from console.operations.startup import check_not_later_release, replace_secret_keys
from core.data_directory import KEYS_FILE
from core.exceptions import UserFacingError

DATABASE_FILE_NAME = "countersign.sqlite3"
SOURCE_ALIAS = "backup"
MIGRATION_POPULATED_APPS = ("auth", "contenttypes")


def create_backup(path: Path, progress: Callable[[str], None]) -> None:
    """Write a consistent database snapshot and its secret keys to `path`. The server may be running."""
    if connection.vendor != "sqlite":
        raise UserFacingError(
            "This install is on PostgreSQL. Back it up with pg_dump, and keep its secret keys with the dump.",
            code="backup_requires_sqlite",
        )
    keys = "\n".join([settings.SECRET_KEY, *map(str, settings.SECRET_KEY_FALLBACKS), ""]).encode()
    try:
        path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise UserFacingError(f"{path} cannot be made: {error.strerror}.", code="backup_not_writable") from error
    try:
        with (
            tempfile.TemporaryDirectory(dir=settings.DATA_DIR) as temporary_directory,
            tarfile.open(path, "w:gz", compresslevel=1) as archive,
        ):
            progress("Taking a snapshot")
            with closing(sqlite3.connect(Path(temporary_directory, DATABASE_FILE_NAME))) as snapshot:
                connection.ensure_connection()
                connection.connection.backup(snapshot)
            header = tarfile.TarInfo(KEYS_FILE)
            header.size, header.mode = len(keys), 0o600
            archive.addfile(header, io.BytesIO(keys))
            progress(f"Compressing {Path(temporary_directory, DATABASE_FILE_NAME).stat().st_size / 1e6:,.0f} MB")
            archive.add(Path(temporary_directory, DATABASE_FILE_NAME), DATABASE_FILE_NAME)
    except (OSError, sqlite3.Error) as error:
        path.unlink()
        raise UserFacingError(f"The backup was not made: {error}.", code="backup_failed") from error


def restore_backup(path: Path, progress: Callable[[str], None]) -> int:
    """Restore the backup at `path` into an empty install, atomically. Return how many calls became `unknown`."""
    if Organization.objects.exists() or User.objects.exists():
        raise UserFacingError(
            "This install is not empty. Restore into a new data folder or a new database.", code="install_not_empty"
        )
    with tempfile.TemporaryDirectory(dir=settings.DATA_DIR) as temporary_directory:
        progress(f"Unpacking {path}")
        keys = _extract_backup(path, Path(temporary_directory, DATABASE_FILE_NAME))
        if settings.KEYS_ARE_SET and keys[0] not in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS):
            raise UserFacingError(
                f"COUNTERSIGN_SECRET_KEYS lacks the backup's key, which is in its file {KEYS_FILE}.",
                code="backup_key_missing",
            )
        sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": Path(temporary_directory, DATABASE_FILE_NAME)}
        connections.settings[SOURCE_ALIAS] = connections.configure_settings({"default": sqlite})["default"]
        check_not_later_release(connections[SOURCE_ALIAS])
        if not settings.KEYS_ARE_SET:
            replace_secret_keys(keys)
        _migrate_source()
        with transaction.atomic():
            KeyCheck.objects.all().delete()
            _copy_rows(progress)
            unknown_call_count = _mark_in_flight_calls_unknown()
            if not settings.KEYS_ARE_SET:
                (settings.DATA_DIR / KEYS_FILE).write_text("\n".join([*keys, ""]))
        connections[SOURCE_ALIAS].close()
    return unknown_call_count


def _extract_backup(path: Path, database: Path) -> list[str]:
    try:
        with tarfile.open(path) as archive, database.open("wb") as target:
            keys, source = archive.extractfile(KEYS_FILE), archive.extractfile(DATABASE_FILE_NAME)
            if keys is None or source is None:
                raise KeyError(DATABASE_FILE_NAME)
            shutil.copyfileobj(source, target)
            return keys.read().decode().split()
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise UserFacingError(
            f"{path} is not a whole backup made by `countersign backup`.", code="invalid_backup"
        ) from error
    except OSError as error:
        raise UserFacingError(
            f"{path} cannot be unpacked: {error.strerror or error}.", code="backup_unreadable"
        ) from error


def _migrate_source() -> None:
    """Migrate the backup under the default alias, which is where a data migration's queries go unless it names one."""
    target = connections[DEFAULT_DB_ALIAS]
    source = connections[DEFAULT_DB_ALIAS] = connections[SOURCE_ALIAS].copy(DEFAULT_DB_ALIAS)
    try:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    finally:
        source.close()
        connections[DEFAULT_DB_ALIAS] = target


def _copy_rows(progress: Callable[[str], None]) -> None:
    models = [
        model
        for model in apps.get_models(include_auto_created=True)
        if model._meta.app_label not in MIGRATION_POPULATED_APPS
    ]
    for model in models:
        rows, copied_count = model._base_manager.using(SOURCE_ALIAS).iterator(1000), 0
        while batch := list(islice(rows, 1000)):
            if copied_count % 100_000 == 0:
                progress(
                    f"Copying {model._meta.verbose_name_plural}"
                    + (f", {copied_count:,} so far" if copied_count else "")
                )
            copied_count += len(model._base_manager.bulk_create(batch))
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)


def _mark_in_flight_calls_unknown() -> int:
    """Mark approved and running calls `unknown`: the original install may have sent them after the backup."""
    Call.objects.filter(state=CallState.HELD).update(
        reason="It was restored from a backup, and may have been approved and run since that was taken."
    )
    calls = Call.objects.filter(state__in=[CallState.APPROVED, CallState.RUNNING])
    reason = "It was under way when a backup was taken, and may have run before that backup was restored."
    return sum(transition_call(call, CallState.UNKNOWN, reason=reason, has_unanswered_attempt=True) for call in calls)
