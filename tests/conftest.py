import asyncio
import gc
import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from django.db import connection, transaction
from hypothesis import HealthCheck, settings
from playwright.sync_api import expect, sync_playwright

from accounts.models import Organization, User, generate_revision
from catalog.clients.connections import close_all_connections
from console.models import KeyCheck
from console.operations.server import create_listener, create_web_server, run_embedded_worker
from console.operations.startup import prepare_database
from core.event_loop import close_event_loop, get_event_loop, run_coroutine
from harness.concurrency import wait_until
from harness.install import Install, scratch_database
from harness.organization import Org
from harness.prerequisites import require_present
from harness.servers import create_helpdesk, serve_asgi
from tests.support.fork_server import ForkedProcess
from tests.support.provider import provider  # noqa: F401
from tests.support.slack_fixtures import decision_route, slack  # noqa: F401
from tests.support.snapshot import Snapshot

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
Install.launch = ForkedProcess

LATENCY_MS = 300
DEVICES = {
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}


def pytest_collection_modifyitems(items):
    # Files with a `timeout` marker start first, so that no slow file runs alone at the end.
    slow_paths = {item.path for item in items if item.get_closest_marker("timeout")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_collection_finish():
    gc.freeze()  # full collections would otherwise traverse every imported object


@pytest.fixture(scope="session")
def template(django_db_blocker, tmp_path_factory):
    """A migrated database without a `KeyCheck` row, which each install copies instead of migrating."""
    with django_db_blocker.unblock(), scratch_database() as url:
        if url:
            connection.settings_dict["NAME"] = urlsplit(url).path[1:]
        prepare_database()
        KeyCheck.objects.all().delete()
        if url:
            connection.close()
            connection.close_pool()  # PostgreSQL copies only a database that has no connections
            yield connection.settings_dict["NAME"]
        else:
            path = tmp_path_factory.mktemp("template") / "database"
            connection.cursor().execute("VACUUM INTO %s", [str(path)])
            yield path


@pytest.fixture(scope="session")
def schema(template):
    with scratch_database(template=template) as url:
        if url:
            connection.settings_dict["NAME"] = urlsplit(url).path[1:]
        prepare_database()
        yield [table for table in connection.introspection.table_names() if table != "django_migrations"]
        close_event_loop()


@pytest.fixture(autouse=True)
def database(request):
    """Empty the tables after each test that is not marked `unit`. Tests commit, because servers use other threads."""
    if request.node.get_closest_marker("unit"):
        yield
        return
    schema = request.getfixturevalue("schema")
    yield
    run_coroutine(close_all_connections())
    with transaction.atomic(), connection.cursor() as cursor:
        for table in schema:
            cursor.execute(f'DELETE FROM "{table}"')


@pytest.fixture(scope="session")
def site(schema):
    """The URL of the web server, which runs in this process without a worker or a scheduler."""
    listener = create_listener("127.0.0.1", 0)
    server = create_web_server()
    server_future = asyncio.run_coroutine_threadsafe(server.serve([listener]), get_event_loop())
    wait_until(lambda: server.started)
    gc.set_threshold(20_000)  # tests allocate many objects, and the server has just lowered the threshold
    yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    server.should_exit = True
    server_future.result(timeout=40)


@pytest.fixture
def worker():
    """A real Celery worker in this process. Without one, approved calls and queued runs are not executed."""
    with run_embedded_worker():
        yield


@pytest.fixture(scope="session")
def shared():
    """Session state: the URL that serves the current test's helpdesk, and a snapshot of acme's initial rows."""
    state = SimpleNamespace(acme=None)

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await state.helpdesk.app(scope, receive, send)

    with serve_asgi(app) as state.url:
        yield state


@pytest.fixture
def helpdesk(site, shared):
    shared.helpdesk = create_helpdesk(site)
    shared.helpdesk.url = shared.url
    return shared.helpdesk


@pytest.fixture
def acme(site, helpdesk, tmp_path, shared, schema):
    """An organization with the helpdesk published; see `Org.standard`."""
    org = Org(site, tmp_path, Org.standard("acme", helpdesk.url))
    if Organization.objects.exists() or User.objects.exists():
        org.apply()
    elif shared.acme:
        org.write()
        shared.acme.restore()
        Organization.objects.update(revision=generate_revision())
    else:
        org.apply()
        # Exclude the tables that a running server writes to in the background.
        prefixes = ("accounts", "catalog", "policies", "provisioning", "schedules_review")
        shared.acme = Snapshot(table for table in schema if table.startswith(prefixes))
    return org


@pytest.fixture
def globex(site, helpdesk, tmp_path):
    org = Org(site, tmp_path, Org.standard("globex", helpdesk.url))
    org.apply()
    return org


@pytest.fixture
def install(tmp_path, template, request):
    """An install of separate processes, on the same kind of database and broker as this test run."""
    unmigrated = request.node.get_closest_marker("unmigrated")
    with Install.create(tmp_path / "install", None if unmigrated else template) as new_install:
        yield new_install


@pytest.fixture(scope="module")
def browser():
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")  # the first is the lightest
    chromium = next(filter(None, map(shutil.which, names)), None)
    require_present(chromium, "Chromium is not installed")
    # Playwright keeps an event loop on this thread, which Django would treat as an async context.
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
    del os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"]


@contextmanager
def open_page(browser, **context_options):
    """Yield a Chromium tab in a new context. A script error in any tab of that context fails the test."""
    context = browser.new_context(timezone_id="UTC", **context_options)
    context.set_default_timeout(20_000)
    expect.set_options(timeout=20_000)
    errors = []
    context.on("weberror", lambda event: errors.append(event.error))
    yield context.new_page()
    context.close()
    assert errors == []


@pytest.fixture
def page(browser):
    """A Chromium tab at desktop width."""
    with open_page(browser, **DEVICES["desktop"]) as tab:
        yield tab


@pytest.fixture(params=DEVICES)
def slow_page(browser, request):
    """A Chromium tab with `LATENCY_MS` added to every request: once as a phone with touch, once as a desktop."""
    with open_page(browser, **DEVICES[request.param]) as tab:
        session = tab.context.new_cdp_session(tab)
        session.send("Network.enable")
        session.send(
            "Network.emulateNetworkConditions",
            {"offline": False, "latency": LATENCY_MS, "downloadThroughput": -1, "uploadThroughput": -1},
        )
        yield tab
