"""Addresses, limits, the database and Django itself."""

from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import django_stubs_ext
import environ

from console import __version__
from console.settings import environment
from core import data_directory

django_stubs_ext.monkeypatch()
env = environ.Env()

# A wheel carries templates/ and static/ inside this package; a checkout has them beside it.
PACKAGE_DIR = Path(__file__).resolve().parents[1]
ASSETS_DIR = PACKAGE_DIR if (PACKAGE_DIR / "templates").is_dir() else PACKAGE_DIR.parent
DATA_DIR = Path(env.str("COUNTERSIGN_DATA_DIR", "~/.countersign")).expanduser().resolve()
DATA_DIR.mkdir(mode=0o700, parents=True, exist_ok=True)

URL_IS_SET = bool(env.str("COUNTERSIGN_URL", ""))
URL = environment.parse_url(env.str("COUNTERSIGN_URL", "") or data_directory.read_last_url(DATA_DIR))
KEYS_ARE_SET = bool(env.str("COUNTERSIGN_SECRET_KEYS", ""))
SECRET_KEY, *SECRET_KEY_FALLBACKS = environment.parse_secret_keys(
    env.list("COUNTERSIGN_SECRET_KEYS", default=[]) or data_directory.load_secret_keys(DATA_DIR)
)

VERSION = __version__
DEBUG = False
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", urlsplit(URL).hostname or ""]
CSRF_TRUSTED_ORIGINS = [URL]
TRUSTED_PROXIES: str = env.str("COUNTERSIGN_TRUSTED_PROXIES", "127.0.0.1,::1")

IS_PUBLIC = URL.startswith("https:")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = SECURE_HSTS_INCLUDE_SUBDOMAINS = IS_PUBLIC
SECURE_SSL_HOST = urlsplit(URL).netloc
SECURE_HSTS_SECONDS = 365 * 24 * 3600 if IS_PUBLIC else 0
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https") if IS_PUBLIC else None
SILENCED_SYSTEM_CHECKS = ["security.W021"]  # putting a domain on the browsers' preload list is for its owner to do

MAX_ARGUMENT_BYTES: int = environment.read_number(env, "COUNTERSIGN_MAX_ARGUMENT_BYTES", 2**20)
MAX_ARGUMENT_DEPTH: int = environment.read_number(env, "COUNTERSIGN_MAX_ARGUMENT_DEPTH", 64)
MAX_RESULT_BYTES: int = environment.read_number(env, "COUNTERSIGN_MAX_RESULT_BYTES", 16 * 2**20)
MAX_FILE_BYTES: int = environment.read_number(env, "COUNTERSIGN_MAX_FILE_BYTES", 20 * 2**20)
MAX_TOOLS: int = environment.read_number(env, "COUNTERSIGN_MAX_TOOLS", 20_000)
MAX_HELD_CALLS: int = environment.read_number(env, "COUNTERSIGN_MAX_HELD_CALLS", 500)
MAX_RUNS_AT_ONCE: int = environment.read_number(env, "COUNTERSIGN_MAX_RUNS_AT_ONCE", 32)
MAX_LOCAL_SESSIONS: int = environment.read_number(env, "COUNTERSIGN_MAX_LOCAL_SESSIONS", 32)
MAX_REMOTE_SESSIONS: int = environment.read_number(env, "COUNTERSIGN_MAX_REMOTE_SESSIONS", 256)
SESSION_IDLE_SECONDS: float = environment.read_number(env, "COUNTERSIGN_SESSION_IDLE_SECONDS", 1800.0)
MAX_REQUEST_BYTES = DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_FILE_BYTES * 3 // 2  # a file grows when it is encoded
DATA_UPLOAD_MAX_NUMBER_FIELDS = MAX_TOOLS + 100
SYNC_SECONDS = environment.read_number(env, "COUNTERSIGN_SYNC_SECONDS", 900.0)
OPEN_ADDRESSES = environment.read_addresses(env, "COUNTERSIGN_OPEN_ADDRESSES")
SLACK_API_URL: str = env.str("COUNTERSIGN_SLACK_API_URL", "") or "https://slack.com/api/"
LEASE = timedelta(seconds=environment.read_number(env, "COUNTERSIGN_LEASE_SECONDS", 45.0))
TICK_SECONDS: float = environment.read_number(env, "COUNTERSIGN_TICK_SECONDS", 2.0)
WATCHDOG_SECONDS: float = environment.read_number(env, "COUNTERSIGN_WATCHDOG_SECONDS", 15.0)
HEARTBEAT_URL = next(iter(environment.read_addresses(env, "COUNTERSIGN_HEARTBEAT_URL")), "")

APPS = [
    "console",
    "provisioning",
    "notifications",
    "schedules",
    "runs",
    "gateway",
    "approvals",
    "calls",
    "policies",
    "catalog",
    "accounts",
]
INSTALLED_APPS = [
    *APPS,
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.forms",
    "django_htmx",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "console.middleware.response_policy.ResponsePolicyMiddleware",
    "core.organization_urls.OrganizationPrefixMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "console.middleware.idempotency.IdempotencyMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "console.middleware.confirmation.ConfirmationMiddleware",
]
ROOT_URLCONF = "console.urls"
STATIC_URL = "/static/"
FORM_RENDERER = "core.forms.FormRenderer"
CSRF_FAILURE_VIEW = "console.views.errors.handle_csrf_failure"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.messages.context_processors.messages",
                "console.navigation.add_navigation_context",
            ],
            "builtins": [
                "django.templatetags.static",
                "django.contrib.humanize.templatetags.humanize",
                "console.templatetags.display",
            ],
        },
    }
]

DATABASES: dict[str, dict[str, Any]]
if env.str("DATABASE_URL", ""):
    DATABASES = {"default": env.db("DATABASE_URL") | {"CONN_HEALTH_CHECKS": True}}
    if "postgresql" not in DATABASES["default"]["ENGINE"]:
        raise environment.InvalidSettingError("DATABASE_URL should look like postgres://user:password@host/name.")
    DATABASES["default"].setdefault("OPTIONS", {}).update(
        connect_timeout=5,
        pool={
            "min_size": 1,
            "max_size": environment.read_number(env, "COUNTERSIGN_DATABASE_CONNECTIONS", 24),
            "timeout": 5,
            "reconnect_timeout": 3,  # otherwise the pool's backoff would outlast an outage
        },
    )
else:
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": DATA_DIR / "countersign.sqlite3",
            "OPTIONS": {
                "transaction_mode": "IMMEDIATE",
                "timeout": 30,
                "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
            },
        }
    }
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
REDIS_URL: str = env.str("REDIS_URL", "")

# Browsers share cookies between the ports of one host, where other Django sites often run.
SESSION_COOKIE_NAME = "countersign_session"
CSRF_COOKIE_NAME = "countersign_csrf"

USE_I18N = False
TIME_ZONE = "UTC"

CACHES = {
    "default": {
        "BACKEND": "django.core.cache.backends.db.DatabaseCache",
        "LOCATION": "countersign_cache",
        "OPTIONS": {"MAX_ENTRIES": 100_000},  # a flood of entries must not evict the sign-in throttles
    }
}

MAIL_IS_SET = bool(env.str("EMAIL_URL", ""))
globals().update(env.email("EMAIL_URL") if MAIL_IS_SET else env.email_url_config("dummymail://"))
EMAIL_TIMEOUT = 15
DEFAULT_FROM_EMAIL: str = env.str("COUNTERSIGN_MAIL_FROM", f"Countersign <countersign@{urlsplit(URL).hostname}>")

METRICS_TOKEN: str = env.str("COUNTERSIGN_METRICS_TOKEN", "")
LOG_FORMAT = environment.read_choice(env, "COUNTERSIGN_LOG_FORMAT", ["json", "text"] if IS_PUBLIC else ["text", "json"])
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"text": {"()": "core.logging.TextFormatter"}, "json": {"()": "core.logging.JSONFormatter"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": LOG_FORMAT}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django.request": {"level": "ERROR"},
        "calls": {"level": "INFO" if LOG_FORMAT == "json" else "WARNING"},
    },
}
