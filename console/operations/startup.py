"""Process startup: applying migrations under a lock, and verifying the secret keys."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cryptography.fernet import InvalidToken
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from console.models import KeyCheck
from core.crypto import derive_keys, get_cipher
from core.data_directory import KEYS_FILE, lock_data_directory
from core.exceptions import UserFacingError

MIGRATION_LOCK_ID = 0x636F756E746572  # any number that no other program on the database uses


def prepare_database(progress: Callable[[str], object] = lambda step: None) -> None:
    with _hold_migration_lock():
        executor = check_not_later_release(connection)
        if not executor.loader.applied_migrations:
            call_command("createcachetable")
            _create_tables(executor)
        elif executor.migration_plan(executor.loader.graph.leaf_nodes()):
            progress("Bringing the database up to date")
            call_command("createcachetable")
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        try:
            KeyCheck.objects.get_or_create(pk=1)
        except InvalidToken:
            origin = "COUNTERSIGN_SECRET_KEYS" if settings.KEYS_ARE_SET else settings.DATA_DIR / KEYS_FILE
            raise UserFacingError(
                f"The secret keys in {origin} are not the ones that this database was made with. Give every process "
                "the same COUNTERSIGN_SECRET_KEYS. A first start without them wrote its key to "
                f"{KEYS_FILE} in its data folder.",
                code="wrong_secret_keys",
            ) from None
    connection.close()


def finish_startup() -> None:
    """Tune garbage collection for a long-running process. Call this after its imports."""
    gc.freeze()  # full collections would otherwise walk everything that was imported
    gc.set_threshold(2000)  # `console/__init__.py` raised the threshold for startup


def check_not_later_release(database: Any) -> MigrationExecutor:
    executor = MigrationExecutor(database)
    disk_migrations = executor.loader.disk_migrations
    if any(
        app in settings.APPS and (app, name) not in disk_migrations for app, name in executor.loader.applied_migrations
    ):
        raise UserFacingError(
            "A later release of Countersign has migrated this database. Upgrade this one to it.",
            code="database_too_new",
        )
    return executor


def replace_secret_keys(secret_keys: list[str]) -> None:
    """Change this process's keys, for a restore."""
    settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS = secret_keys
    derive_keys.cache_clear()
    get_cipher.cache_clear()


def _create_tables(executor: MigrationExecutor) -> None:
    """Create an empty database's tables from the models, and record every migration as applied.

    Replaying the migrations gives the same schema, and takes several times as long as the rest of a first start.
    """
    executor.recorder.ensure_schema()
    with connection.schema_editor() as editor:  # one transaction
        for model in apps.get_models():
            if model._meta.can_migrate(connection):
                editor.create_model(model)
        for app_label, name in executor.loader.disk_migrations:
            executor.recorder.record_applied(app_label, name)
    emit_post_migrate_signal(verbosity=0, interactive=False, db=connection.alias)


@contextmanager
def _hold_migration_lock() -> Iterator[None]:
    if connection.vendor == "sqlite":
        with lock_data_directory(settings.DATA_DIR):
            yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK_ID])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [MIGRATION_LOCK_ID])
