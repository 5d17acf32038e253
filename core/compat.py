"""Every use of a private or provisional library name for which no public hook exists.

Libraries are imported inside the functions, so that a light command does not load the MCP SDK. Web and worker
processes call `check_library_internals` at start-up. Add a probe to `PROBES` for each new use.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

if TYPE_CHECKING:
    import httpcore2
    import httpx2
    from anyio.streams.text import TextReceiveStream


def replace_connection_pool(transport: "httpx2.AsyncHTTPTransport", pool: "httpcore2.AsyncConnectionPool") -> None:
    """Make `transport` send through `pool`. httpx2 has no parameter for a network backend."""
    if not isinstance(getattr(transport, "_pool", None), type(pool)):
        raise ImproperlyConfigured(
            "The address guard cannot be installed: httpx2.AsyncHTTPTransport has no `_pool`. "
            "No outbound request is sent until a supported version of httpx2 is installed."
        )
    transport._pool = pool


def patch_stdio_client(stream_class: "type[TextReceiveStream]") -> None:
    """Make the MCP SDK read a local command's output with `stream_class`, and pass it no variable such as HOME."""
    from mcp.client import stdio

    stdio.DEFAULT_INHERITED_ENV_VARS.clear()
    vars(stdio)["TextReceiveStream"] = stream_class


def record_second_factor_authentication(request: HttpRequest) -> None:
    """Tell allauth that `request.user` has just entered a code, so that it requires no reauthentication."""
    from allauth.account.internal.flows.login import record_authentication

    record_authentication(request, request.user, "mfa")


def set_request_body(request: HttpRequest, body: bytes) -> None:
    """Set the body of an `HttpRequest` that has no input stream."""
    request._body = body


def create_bounded_sql_parser(dialect: str, max_steps: int) -> Any:
    """Return a sqlglot parser class that raises `TimeoutError` after `max_steps` tokens, backtracking included.

    sqlglot backtracks exponentially on some input. This is probed here and not at start-up, because only an install
    with SQL conditions should pay for importing sqlglot.
    """
    from sqlglot.dialects.dialect import Dialect

    base: Any = Dialect.get_or_raise(dialect).parser_class

    class BoundedParser(base):  # type: ignore[misc]
        step_count = 0

        def _advance(self, times: int = 1) -> None:
            self.step_count += 1
            if self.step_count > max_steps:
                raise TimeoutError(f"parsing took more than {max_steps} steps")
            super()._advance(times)

    if not _probe_sql_parser(BoundedParser(dialect=dialect)):
        raise ImproperlyConfigured(
            "SQL cannot be parsed in bounded time: sqlglot no longer calls `Parser._advance` for each token. "
            "No statement counts as read-only until the version in requirements.lock is installed."
        )
    return BoundedParser


def _probe_sql_parser(parser: Any) -> bool:
    statement = "SELECT a, b FROM c"
    tokens = parser.dialect.tokenize(statement)
    parser.parse(tokens, statement)
    return bool(parser.step_count >= len(tokens))


def _probe_connection_pool() -> bool:
    import httpcore2
    import httpx2

    # `verify=False` only avoids loading the certificate store: this transport sends nothing.
    return isinstance(httpx2.AsyncHTTPTransport(verify=False)._pool, httpcore2.AsyncConnectionPool)


def _probe_stdio_environment() -> bool:
    from mcp.client import stdio

    is_read = "DEFAULT_INHERITED_ENV_VARS" in stdio.get_default_environment.__code__.co_names
    return is_read and isinstance(stdio.DEFAULT_INHERITED_ENV_VARS, list)


def _probe_stdio_stream() -> bool:
    from anyio.streams.text import TextReceiveStream
    from mcp.client import stdio

    is_subclass = issubclass(vars(stdio)["TextReceiveStream"], TextReceiveStream)
    return is_subclass and _get_parameter_names(TextReceiveStream.__post_init__) == ["self", "encoding", "errors"]


def _probe_server_middleware() -> bool:
    """`gateway.mcp.endpoint` replaces the items of this list."""
    from mcp.server import Server

    return isinstance(Server("probe").middleware, list)


def _probe_tool_list_encoding() -> bool:
    """`gateway.mcp.request_context` replaces these bytes of a response with the cached tool list."""
    from mcp import types

    response = types.JSONRPCResponse(jsonrpc="2.0", id=1, result=types.ListToolsResult(tools=[]).model_dump())
    return '"tools":[]' in response.model_dump_json()


def _probe_authentication_record() -> bool:
    from allauth.account.internal.flows.login import record_authentication

    return _get_parameter_names(record_authentication)[:3] == ["request", "user", "method"]


def _probe_worker_stop_flag() -> bool:
    """The embedded worker is stopped, and the dispatcher detects a shutdown, through this flag."""
    from celery.worker import state

    return "should_stop" in state.maybe_shutdown.__code__.co_names and hasattr(state, "should_stop")


def _probe_request_body() -> bool:
    request = HttpRequest()
    set_request_body(request, b"probe")
    return request.body == b"probe"


def _get_parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


PROBES: dict[str, Callable[[], bool]] = {
    "httpx2.AsyncHTTPTransport._pool": _probe_connection_pool,
    "mcp.client.stdio.DEFAULT_INHERITED_ENV_VARS": _probe_stdio_environment,
    "mcp.client.stdio.TextReceiveStream": _probe_stdio_stream,
    "mcp.server.Server.middleware": _probe_server_middleware,
    "mcp.types.ListToolsResult.tools": _probe_tool_list_encoding,
    "allauth.account.internal.flows.login.record_authentication": _probe_authentication_record,
    "celery.worker.state.should_stop": _probe_worker_stop_flag,
    "django.http.HttpRequest._body": _probe_request_body,
}


def find_changed_internals() -> list[str]:
    """Return the keys of `PROBES` whose probe returns False or raises."""
    changed_names = []
    for name, probe in PROBES.items():
        try:
            is_unchanged = probe()
        except Exception:
            is_unchanged = False
        if not is_unchanged:
            changed_names.append(name)
    return changed_names


def check_library_internals() -> None:
    """Exit if a probe fails. It raises `SystemExit` because Celery only logs an `Exception` from a signal receiver."""
    if changed_names := find_changed_internals():
        raise SystemExit(
            f"Countersign cannot start. An installed library has changed {', '.join(changed_names)}. "
            "Install the versions in requirements.lock."
        )
