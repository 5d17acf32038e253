"""A decorator that runs a function only when Countersign allows it, and reports the outcome."""

import asyncio
import functools
import inspect
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, TypeVar, cast

from countersign_client.protocol import (
    BLOCKING_LEASE_SECONDS,
    POLL_INTERVAL_SECONDS,
    CallNotExecutedError,
    CallStatus,
    CountersignError,
    ProtocolClient,
)
from countersign_client.signatures import build_arguments_model, format_output, parse_arguments, serialize_arguments

Function = TypeVar("Function", bound=Callable[..., Any])
SideEffects = Literal["read", "write", "destructive"]

MAX_OUTPUT_LENGTH = 200_000  # within the server's body limit even if every character is escaped

logger = logging.getLogger(__name__)


class Countersign:
    """The functions of one server that has `client: python`."""

    def __init__(self, server: str, *, url: str = "", token: str = "") -> None:
        self.server, self.client = server, ProtocolClient(url, token)
        self.tools: dict[str, FunctionTool] = {}

    def tool(self, *, side_effects: SideEffects = "destructive", name: str = "") -> Callable[[Function], Function]:
        """Decorate a sync or async function. A call to it waits while it is held."""

        def decorate_function(function: Function) -> Function:
            tool = FunctionTool(self, function, name or function.__name__, side_effects)
            self.tools[tool.name] = tool
            wrapper = functools.wraps(function)(tool.build_wrapper())
            wrapper.__dict__["countersign_tool"] = tool
            return cast(Function, wrapper)

        return decorate_function

    def register_tools(self) -> str | None:
        """Propose every definition. Return the URL at which an admin accepts them, or None if all are accepted."""
        tools = list(self.tools.values())
        response = self.client.post("register", {"server": self.server, "tools": [tool.definition for tool in tools]})
        for tool in tools:
            tool.is_accepted = tool.name in response["accepted"]
        return response["url"] if response["pending"] else None


class FunctionTool:
    def __init__(self, owner: Countersign, function: Callable[..., Any], name: str, side_effects: SideEffects) -> None:
        if side_effects not in ("read", "write", "destructive"):
            raise ValueError(f"{name}: side_effects must be 'read', 'write' or 'destructive', not {side_effects!r}")
        self.owner, self.client, self.function, self.name = owner, owner.client, function, name
        self.is_read, self.is_async = side_effects == "read", inspect.iscoroutinefunction(function)
        self.is_accepted = False
        self.description, self.model = inspect.getdoc(function) or "", build_arguments_model(function)
        self.definition: dict[str, Any] = {
            "name": name,
            "description": self.description,
            "inputSchema": self.model.model_json_schema(),
            "annotations": {"readOnlyHint": self.is_read, "destructiveHint": side_effects == "destructive"},
        }

    def build_wrapper(self) -> Callable[..., Any]:
        signature = inspect.signature(self.function)

        def submit_new_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallStatus:
            arguments = serialize_arguments(self.model, signature.bind(*args, **kwargs).arguments)
            call = self.submit_call(uuid.uuid4().hex, arguments, BLOCKING_LEASE_SECONDS)
            if call.state == "held":
                logger.warning("%s", call.message)  # shown without any logging configuration, because it has the link
            return call

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            call = submit_new_call(args, kwargs)
            try:
                call = self.wait_and_claim(call, BLOCKING_LEASE_SECONDS)
            except KeyboardInterrupt:
                self._cancel_call(call)
                raise
            return self.execute_call(call)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            submission = asyncio.ensure_future(asyncio.to_thread(submit_new_call, args, kwargs))
            try:
                call = await self.wait_and_claim_async(await asyncio.shield(submission), BLOCKING_LEASE_SECONDS)
            except asyncio.CancelledError:
                with suppress(Exception):  # a failed submission leaves nothing to cancel
                    await asyncio.to_thread(self._cancel_call, await submission)
                raise
            return await self.execute_call_async(call)

        return call_async if self.is_async else call_sync

    def submit_call(self, tool_use_id: str, arguments: dict[str, Any], lease_seconds: float) -> CallStatus:
        """Submit the call without claiming it. A repeated `tool_use_id` returns the current state of its call."""
        if not self.is_accepted:
            url = self.owner.register_tools()
            if not self.is_accepted:
                message = f"The definition of {self.name} is waiting for an admin's acceptance at {url}"
                raise CountersignError(message, "definition_not_accepted")
        body = {"server": self.owner.server, "tool": self.name, "arguments": arguments, "lease_seconds": lease_seconds}
        return self.client.send_operation("submit", tool_use_id, claim=False, client="Python", retry=False, **body)

    def wait_and_claim(self, call: CallStatus, lease_seconds: float) -> CallStatus:
        while call.state in ("held", "approved"):  # the recheck of a claim can hold the call again
            if call.state == "held":
                call = self.client.wait_for_decision(call.tool_use_id, lease_seconds)
            elif (call := self._claim_call(call)).state == "approved":
                time.sleep(POLL_INTERVAL_SECONDS)
        return _require_claim(call)

    async def wait_and_claim_async(self, call: CallStatus, lease_seconds: float) -> CallStatus:
        while call.state in ("held", "approved"):
            if call.state == "held":
                call = await self.client.wait_for_decision_async(call.tool_use_id, lease_seconds)
            elif (call := await asyncio.to_thread(self._claim_call, call)).state == "approved":
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
        return _require_claim(call)

    def execute_call(self, call: CallStatus) -> Any:
        """Run a sync function with the arguments of the claimed `call`, and report its result or exception."""
        values = self._parse_approved_arguments(call)
        try:
            result = self.function(**values)
        except Exception as error:
            self._report_outcome(call, "failed", error)
            raise
        self._report_outcome(call, "succeeded", result)
        return result

    async def execute_call_async(self, call: CallStatus) -> Any:
        if not self.is_async:
            return await asyncio.to_thread(self.execute_call, call)
        values = await asyncio.to_thread(self._parse_approved_arguments, call)
        try:
            result = await self.function(**values)
        except Exception as error:
            await asyncio.to_thread(self._report_outcome, call, "failed", error)
            raise
        await asyncio.to_thread(self._report_outcome, call, "succeeded", result)
        return result

    def _claim_call(self, call: CallStatus) -> CallStatus:
        return self.client.send_operation("claim", call.tool_use_id, arguments=call.arguments)

    def _cancel_call(self, call: CallStatus) -> None:
        with suppress(CountersignError):  # the lease then cancels it
            self.client.send_operation("cancel", call.tool_use_id)

    def _parse_approved_arguments(self, call: CallStatus) -> dict[str, Any]:
        try:
            return parse_arguments(self.model, call.arguments)
        except ValueError as error:  # a reviewer's edit can satisfy the JSON Schema and fail a validator
            self._report_outcome(call, "not_executed", error)
            raise CallNotExecutedError(f"The approved arguments are invalid: {error}", "cancelled") from error

    def _report_outcome(self, call: CallStatus, outcome: str, value: object) -> None:
        """Never raise, because the caller must receive the outcome of a function that has run."""
        try:
            output = format_output(value) if outcome == "succeeded" else f"{type(value).__name__}: {value}"
        except ValueError:
            output = repr(value)
        try:
            self.client.send_operation(
                "report", call.tool_use_id, retry=True, outcome=outcome, output=output[:MAX_OUTPUT_LENGTH]
            )
        except CountersignError as error:
            logger.error("%s: the outcome %r of %s was not recorded: %s", self.name, outcome, call.url, error)


def _require_claim(call: CallStatus) -> CallStatus:
    if not call.claimed:
        raise CallNotExecutedError(f"{call.message} {call.output or ''}".strip(), call.state)
    return call
