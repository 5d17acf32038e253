"""The OAuth endpoints that clients call: discovery, registration, tokens and revocation."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, JsonResponse
from django.urls import reverse
from django.views.decorators.csrf import csrf_exempt
from oauth2_provider.oauth2_backends import get_oauthlib_core

from accounts.models import TokenScope
from accounts.permissions import allow_anonymous
from gateway.addresses import MCP_PATH, get_site_url
from gateway.oauth import clients
from gateway.oauth.clients import (
    AUTH_METHODS,
    GRANT_TYPES,
    MAX_METADATA_BYTES,
    InvalidClientError,
    RegistrationRateLimitError,
)

View = Callable[..., HttpResponse]

TOKEN_PARAMETERS = {"client_id", "client_secret", "grant_type", "code", "code_verifier", "redirect_uri", "resource"}
TOKEN_PARAMETERS |= {"refresh_token", "token", "token_type_hint"}


def allow_cross_origin(method: str) -> Callable[[View], View]:
    """Allow `method` requests from any origin, without CSRF checks. Use it only on views that read no cookie."""

    def decorator(view: View) -> View:
        @wraps(view)
        def wrapper(request: HttpRequest, **kwargs: Any) -> HttpResponse:
            if request.method == method:
                response = view(request, **kwargs)
            else:
                response = HttpResponse(status=204) if request.method == "OPTIONS" else HttpResponseNotAllowed([method])
            response["Access-Control-Allow-Origin"] = "*"
            response["Access-Control-Allow-Headers"] = "Authorization, Content-Type, MCP-Protocol-Version"
            response["Cache-Control"] = "no-store"
            return response

        return allow_anonymous(csrf_exempt(wrapper))

    return decorator


@allow_cross_origin("GET")
def get_resource_metadata(request: HttpRequest, resource: str = "/mcp") -> HttpResponse:
    if not MCP_PATH.fullmatch(resource):
        raise Http404
    return JsonResponse(
        {
            "resource": get_site_url(request.get_host()) + resource,
            "resource_name": "Countersign",
            "authorization_servers": [settings.URL],
            "scopes_supported": [TokenScope.MCP],
            "bearer_methods_supported": ["header"],
        }
    )


@allow_cross_origin("GET")
def get_server_metadata(request: HttpRequest) -> HttpResponse:
    return JsonResponse(
        {
            "issuer": settings.URL,
            "authorization_endpoint": settings.URL + reverse("consent"),
            "token_endpoint": settings.URL + reverse("oauth_token"),
            "registration_endpoint": settings.URL + reverse("oauth_register"),
            "revocation_endpoint": settings.URL + reverse("oauth_revoke"),
            "scopes_supported": [TokenScope.MCP],
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": GRANT_TYPES,
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": AUTH_METHODS,
            "revocation_endpoint_auth_methods_supported": AUTH_METHODS,
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
        }
    )


@allow_cross_origin("POST")
def register_client(request: HttpRequest) -> HttpResponse:
    try:
        body = request.read(MAX_METADATA_BYTES + 1)
        return JsonResponse(clients.register_client(body, address=request.META.get("REMOTE_ADDR", "")), status=201)
    except InvalidClientError as error:
        response = _build_error_response(error.code, str(error), error.status)
        if isinstance(error, RegistrationRateLimitError):
            response["Retry-After"] = "60"
        return response


@allow_cross_origin("POST")
def issue_token(request: HttpRequest) -> HttpResponse:
    if request.POST.get("grant_type") not in GRANT_TYPES:
        return _build_error_response(
            "unsupported_grant_type", f"Send a form with grant_type {' or '.join(GRANT_TYPES)}.", 400
        )
    return _delegate_to_oauthlib(get_oauthlib_core().create_token_response, request)


@allow_cross_origin("POST")
def revoke_token(request: HttpRequest) -> HttpResponse:
    return _delegate_to_oauthlib(get_oauthlib_core().create_revocation_response, request)


def _delegate_to_oauthlib(create_response: Callable[[HttpRequest], Any], request: HttpRequest) -> HttpResponse:
    if request.META.get("QUERY_STRING") or not all(str(value).isprintable() for value in request.POST.values()):
        return _build_error_response(
            "invalid_request", "Send the parameters as a form in the body, without control characters.", 400
        )
    # oauthlib exposes every parameter as a request attribute, so unknown ones could shadow its own.
    form = request.POST.copy()
    for name in form.keys() - TOKEN_PARAMETERS:
        del form[name]
    request.POST = form  # type: ignore[assignment]
    _, headers, body, status = create_response(request)
    return HttpResponse(body or "", status=status, headers=headers)


def _build_error_response(code: str, description: str, status: int) -> JsonResponse:
    return JsonResponse({"error": code, "error_description": description}, status=status)
