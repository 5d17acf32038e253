"""How MCP clients sign in."""

from console.settings import environment
from console.settings.base import INSTALLED_APPS, SILENCED_SYSTEM_CHECKS, env

INSTALLED_APPS += ["oauth2_provider"]
OAUTH2_PROVIDER_APPLICATION_MODEL = "oauth2_provider.Application"  # migrations need it spelled out

# The client IDs whose metadata documents are on a private address, which only the host's operator can open.
PRIVATE_CLIENTS = environment.read_addresses(env, "COUNTERSIGN_PRIVATE_CLIENTS")
REGISTRATIONS_A_MINUTE: int = environment.read_number(env, "COUNTERSIGN_REGISTRATIONS_A_MINUTE", 20)
CLIENT_SCHEMES = environment.read_list(env, "COUNTERSIGN_CLIENT_SCHEMES", "cursor,vscode,vscode-insiders")

OAUTH2_PROVIDER = {
    "OAUTH2_SERVER_CLASS": "oauthlib.oauth2.WebApplicationServer",  # codes and refresh tokens, and no other grant
    "OAUTH2_VALIDATOR_CLASS": "gateway.oauth.validator.ConnectionValidator",
    "SCOPES": {"mcp": "Use your tools"},
    "ACCESS_TOKEN_EXPIRE_SECONDS": 3600,
    "REFRESH_TOKEN_EXPIRE_SECONDS": 30 * 86400,
    "REFRESH_TOKEN_REUSE_PROTECTION": True,
    "ALLOWED_REDIRECT_URI_SCHEMES": ["https", "http", *CLIENT_SCHEMES],
    "ALLOW_LOCALHOST_LOOPBACK": True,  # a local client listens on whichever port is free
    "COMPLIANT_BCP_RFC9700_TOKEN_STORAGE": True,  # only hashes are stored
    "COMPLIANT_BCP_RFC9700_IMPLICIT_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PASSWORD_GRANT": True,
    "COMPLIANT_BCP_RFC9700_PKCE_METHOD": True,
    "COMPLIANT_BCP_RFC9700_ACCESS_TOKEN_TRANSPORT": True,
    "CIMD_ENABLED": True,
    "CIMD_METADATA_FETCHER": "gateway.oauth.metadata_documents.MetadataFetcher",
    "CIMD_REGISTRATION_PERMISSION_CLASSES": ["gateway.oauth.metadata_documents.ConsentOnlyPermission"],
}
SILENCED_SYSTEM_CHECKS += [
    "oauth2_provider.W005",  # the consent page adds `iss` itself
    "oauth2_provider.W008",  # local clients need http, and registration allows it on loopback only
]
