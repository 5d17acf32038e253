"""How people sign in; docs/sign-in.md lists the variables."""

import re
from datetime import timedelta
from typing import Any

from console.settings import environment
from console.settings.base import INSTALLED_APPS, MIDDLEWARE, URL, env

INSTALLED_APPS += [
    "allauth",
    "allauth.account",
    "allauth.mfa",
    "allauth.socialaccount",
    "allauth.socialaccount.providers.openid_connect",
]
MIDDLEWARE += ["allauth.account.middleware.AccountMiddleware"]

AUTH_USER_MODEL = "accounts.User"
AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 10}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
LOGIN_URL = LOGOUT_REDIRECT_URL = "account_login"
LOGIN_REDIRECT_URL = "overview"
PASSWORD_RESET_TIMEOUT = 3600
INVITATION_LASTS = timedelta(days=environment.read_number(env, "COUNTERSIGN_INVITATION_DAYS", 7.0))

ACCOUNT_ADAPTER = "accounts.adapters.AccountAdapter"
ACCOUNT_LOGIN_METHODS = {"email"}
ACCOUNT_SIGNUP_FIELDS = ["email*", "password1*"]
ACCOUNT_USER_MODEL_USERNAME_FIELD = None
ACCOUNT_EMAIL_VERIFICATION = "none"
ACCOUNT_EMAIL_UNKNOWN_ACCOUNTS = False
ACCOUNT_EMAIL_SUBJECT_PREFIX = ""
ACCOUNT_SESSION_REMEMBER = True
ACCOUNT_DEFAULT_HTTP_PROTOCOL = URL.partition(":")[0]

MFA_ADAPTER = "accounts.adapters.SecondFactorAdapter"
MFA_TOTP_ISSUER = "Countersign"
MFA_TOTP_TOLERANCE = 1
MFA_ALLOW_UNVERIFIED_EMAIL = True  # addresses are proven by invitation, not by allauth's own mails


def parse_groups(text: str) -> list[tuple[str, str, str, str]]:
    """(group, organization, role, server) for each `group=org:role` or `group=org:role@server`, split by `;`."""
    name_pattern, mappings = r"[a-z0-9][a-z0-9_-]{0,49}", []
    for entry in filter(str.strip, text.split(";")):
        match = re.fullmatch(
            rf"(.+?)\s*=\s*({name_pattern}):({name_pattern})(?:@({name_pattern}))?",
            entry.strip(),
            re.IGNORECASE | re.ASCII,
        )
        if match is None:
            raise environment.InvalidSettingError(
                f"COUNTERSIGN_OIDC_GROUPS: {entry.strip()!r} is neither group=org:role nor group=org:role@server."
            )
        mappings.append((match[1], match[2].lower(), match[3].lower(), (match[4] or "").lower()))
    return mappings


OIDC_ISSUER: str = env.str("COUNTERSIGN_OIDC_ISSUER", "").strip().rstrip("/")
OIDC_NAME: str = env.str("COUNTERSIGN_OIDC_NAME", "your company account")
OIDC_MAX_AGE = timedelta(hours=environment.read_number(env, "COUNTERSIGN_OIDC_MAX_AGE_HOURS", 168.0))
OIDC_GROUPS = parse_groups(env.str("COUNTERSIGN_OIDC_GROUPS", ""))
OIDC_GROUPS_CLAIM: str = env.str("COUNTERSIGN_OIDC_GROUPS_CLAIM", "groups")
OIDC_TRUST_EMAIL: bool = env.bool("COUNTERSIGN_OIDC_TRUST_EMAIL", False)

SOCIALACCOUNT_ADAPTER = "console.identity_provider.ProviderAdapter"
# A link, not a form: the content security policy would stop a form at each of the provider's redirects.
SOCIALACCOUNT_LOGIN_ON_GET = True
SOCIALACCOUNT_PROVIDERS: dict[str, Any] = {}
if OIDC_ISSUER:
    _provider = {
        "provider_id": "company",
        "name": OIDC_NAME,
        "client_id": environment.read_required(env, "COUNTERSIGN_OIDC_CLIENT_ID", "COUNTERSIGN_OIDC_ISSUER"),
        "secret": environment.read_required(env, "COUNTERSIGN_OIDC_CLIENT_SECRET", "COUNTERSIGN_OIDC_ISSUER"),
        "settings": {
            "server_url": OIDC_ISSUER,
            "scope": env.str("COUNTERSIGN_OIDC_SCOPES", "openid email profile").split(),
            "oauth_pkce_enabled": True,
        },
    }
    SOCIALACCOUNT_PROVIDERS["openid_connect"] = {"APPS": [_provider]}
