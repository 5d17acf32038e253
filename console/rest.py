"""The REST API: every app's routers, the OpenAPI document and the error format."""

import re
from functools import wraps
from http import HTTPStatus
from typing import Any

from django.db import DataError, InterfaceError, OperationalError
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation

import accounts.api.audit_log
import accounts.api.invitations
import accounts.api.tokens
import approvals.api.advance_approvals
import approvals.api.approvals
import approvals.api.policy_suggestions
import calls.api.calls
import calls.api.explanations
import calls.api.rules
import calls.api.stop
import catalog.api.credentials
import catalog.api.servers
import console.api.access_review
import console.api.members
import console.api.organization
import console.api.status
import gateway.api.calls
import gateway.api.connections
import notifications.api
import policies.api.agents
import policies.api.auto_approvals
import policies.api.destinations
import policies.api.tools
import provisioning.api
import runs.api.bindings
import runs.api.chat
import runs.api.runs
import schedules.api.external_schedules
import schedules.api.findings
import schedules.api.standing_agents
from accounts.permissions import TokenRequest
from console import __version__
from console.api.preconditions import add_etag, check_if_match
from console.api.unknown_keys import refuse_unknown_keys
from core.exceptions import UserFacingError

ROUTERS = [
    accounts.api.audit_log.router,
    accounts.api.invitations.router,
    console.api.organization.router,
    accounts.api.tokens.router,
    catalog.api.credentials.router,
    catalog.api.servers.router,
    policies.api.agents.router,
    policies.api.auto_approvals.router,
    policies.api.destinations.router,
    policies.api.tools.router,
    calls.api.calls.router,
    calls.api.explanations.router,
    calls.api.rules.router,
    calls.api.stop.router,
    approvals.api.advance_approvals.router,
    approvals.api.approvals.router,
    approvals.api.policy_suggestions.router,
    gateway.api.calls.router,
    gateway.api.connections.router,
    runs.api.bindings.router,
    runs.api.chat.router,
    runs.api.runs.router,
    schedules.api.external_schedules.router,
    schedules.api.findings.router,
    schedules.api.standing_agents.router,
    notifications.api.router,
    provisioning.api.router,
    console.api.access_review.router,
    console.api.members.router,
    console.api.status.router,
]
STORAGE_ERRORS = (DataError, UnicodeEncodeError, OverflowError)
STORAGE_ERROR_MESSAGE = "A value is too long or too large, or holds a NUL or broken Unicode. Nothing was changed."
ERROR_DESCRIPTIONS = {
    400: "The request cannot be read.",
    401: "The token is missing, revoked or not for the API.",
    403: "The token's member lacks the role.",
    404: "There is no such thing in the token's organization.",
    409: "The request conflicts with the current state, usually after a concurrent change.",
    412: "`If-Match` is not the current `ETag`.",
    413: "The request is past a limit.",
    422: "A key is unknown or a value is not acceptable; the message names it.",
    503: "The database is not answering.",
}
ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["code", "message"],
            "properties": {"code": {"type": "string"}, "reason": {"type": "string"}, "message": {"type": "string"}},
        }
    },
}


class CountersignApi(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        """Derive the id from the method and path, so that moving or renaming a view changes no generated client."""
        path = re.sub(r"\{(?:\w+:)?(\w+)\}", r"by_\1", operation.path)
        return re.sub(r"\W+", "_", f"{'_'.join(operation.methods)}/{path}").strip("_").lower()

    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        """Add the common error responses and the permitted roles (`x-roles`) to each operation."""
        schema = super().get_openapi_schema(**options)
        schema["components"]["schemas"]["Error"] = ERROR_SCHEMA
        content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
        roles = {
            self.get_openapi_operation_id(operation): getattr(operation.auth_callbacks[0], "access", ())
            for router in ROUTERS
            for view in router.path_operations.values()
            for operation in view.operations
        }
        for operations in schema["paths"].values():
            for operation in operations.values():
                operation["x-roles"] = list(roles[operation["operationId"]])
                body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
                for variant in body.get("anyOf", body.get("allOf", [body])):
                    if name := variant.get("$ref", "").rpartition("/")[2]:
                        schema["components"]["schemas"][name].setdefault("additionalProperties", False)
                for status, description in ERROR_DESCRIPTIONS.items():
                    operation["responses"].setdefault(status, {"description": description, "content": content})
        return schema


def add_request_checks(operation: Operation) -> None:
    """Check unknown keys and `If-Match` after authentication and validation, and before the route's function."""
    view = operation.view_func

    @wraps(view)
    def run_checked(request: TokenRequest, **arguments: Any) -> Any:
        refuse_unknown_keys(request, operation, arguments)
        with check_if_match(request):
            return view(request, **arguments)

    operation.view_func = run_checked


api = CountersignApi(title="Countersign", version=__version__, urls_namespace="api", openapi_url=None)
api.add_decorator(add_etag, mode="view")
for router in ROUTERS:
    for path_view in router.path_operations.values():
        for route in path_view.operations:
            add_request_checks(route)
    api.add_router("", router)


def build_error_response(status: int, message: str, reason: str = "") -> HttpResponse:
    """Build the REST error body. `code` names the HTTP status, and `reason` the specific cause if one is known."""
    code = HTTPStatus(status).name.lower()
    response = JsonResponse({"error": {"code": code, "reason": reason or code, "message": message}}, status=status)
    if status == HTTPStatus.UNAUTHORIZED:
        response["WWW-Authenticate"] = "Bearer"
    return response


@api.exception_handler(UserFacingError)
@api.exception_handler(Http404)
@api.exception_handler(HttpError)
@api.exception_handler(AuthenticationError)
@api.exception_handler(ValidationError)
@api.exception_handler(OperationalError)
@api.exception_handler(InterfaceError)
def handle_exception(request: HttpRequest, error: object) -> HttpResponse:
    match error:
        case UserFacingError():
            return build_error_response(error.status, str(error), error.code)
        case Http404():
            return build_error_response(404, "There is no such thing in this organization.")
        case AuthenticationError():
            return build_error_response(
                401, "Send a valid token with the api scope, as `Authorization: Bearer <token>`."
            )
        case HttpError():
            return build_error_response(error.status_code, error.message)
        case ValidationError():
            return build_error_response(
                422, "; ".join(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors)
            )
    return build_error_response(503, "The database is not answering. Try again shortly.")
