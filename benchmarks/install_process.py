"""Installs of different sizes side by side, each in a process of its own with its own database."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import django
from django.utils.module_loading import import_string

from harness.install import scratch_database


@contextmanager
def create_install_process():
    """Like `start_install_process`, with a scratch database on the server of DATABASE_URL, or on SQLite."""
    with (
        TemporaryDirectory() as directory,
        scratch_database() as url,
        start_install_process(directory, url) as call_remote,
    ):
        yield call_remote


@contextmanager
def start_install_process(directory, database_url):
    """Yield `call_remote("module.function", *arguments)`. Functions are named because only the child sets up Django."""
    with ProcessPoolExecutor(1, get_context("spawn"), _initialize_process, (directory, database_url)) as pool:
        yield lambda *call: pool.submit(_call_by_name, *call).result()


def _call_by_name(name, *arguments):
    return import_string(f"benchmarks.{name}")(*arguments)


def _initialize_process(directory, database_url):
    os.environ.update(
        DJANGO_SETTINGS_MODULE="console.settings",
        COUNTERSIGN_DATA_DIR=directory,
        DATABASE_URL=database_url,
        REDIS_URL="",
    )
    django.setup()
    from console.operations.startup import finish_startup, prepare_database

    prepare_database()
    finish_startup()
