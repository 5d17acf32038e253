"""Model requests through pydantic-ai. Importing it takes seconds, so callers import this module lazily."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel
from pydantic_ai import Agent, exceptions, messages
from pydantic_ai.direct import model_request
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIResponsesModelSettings
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from catalog.clients.transports import ResultTooLargeError, limit_response_size
from catalog.schemas import SECRET_PLACEHOLDER
from core.exceptions import UserFacingError
from core.fields import sanitize_text
from core.http_client import create_http_client
from runs.budget import ModelSelection
from runs.models import Binding, Entry

OutputT = TypeVar("OutputT", bound=BaseModel)

NO_RESULT_MESSAGE = "The run ended before this call had a result. If it was waiting for approval, it may still run."
# Provider clients add headers from environment variables, which must not reach an organization's address.
ALLOWED_HEADERS = {"host", "accept", "content-type", "content-length", "user-agent"}
ALLOWED_HEADERS |= {"authorization", "x-api-key", "anthropic-version", "anthropic-beta"}
ERROR_DESCRIPTIONS: dict[type[Exception], str] = {
    exceptions.ModelQuotaExceededError: "is out of quota",
    exceptions.ModelRateLimitError: "is over its rate limit",
    exceptions.ModelAuthenticationError: "did not accept the key",
    exceptions.ModelNotFoundError: "has no such model, or the address is wrong",
    exceptions.ModelContextWindowExceededError: "was sent more than the model can read",
    exceptions.ModelRequestTimeout: "timed out after {timeout_seconds:g} s",
    exceptions.ModelConnectionError: "cannot be reached",
    exceptions.ModelUnavailableError: "is down",
    exceptions.ModelServerError: "is down",
    exceptions.ModelHTTPError: "did not take the request",
    Exception: "gave an answer that cannot be used",
}


@dataclass(frozen=True)
class RequestLimits:
    timeout_seconds: float  # total for all attempts
    max_retries: int


BACKGROUND_LIMITS, INTERACTIVE_LIMITS = RequestLimits(600, 3), RequestLimits(90, 1)


@dataclass(frozen=True)
class ToolCallRequest:
    """A tool call requested by the model, not yet validated."""

    id: str
    name: str
    arguments: dict[str, Any] | None  # None if they are not a JSON object


@dataclass(frozen=True)
class ModelReply:
    text: str
    tool_calls: list[ToolCallRequest]
    message: Any
    cut_off: bool
    failure: str  # the error message if the provider refused, filtered or failed the response
    input_tokens: int  # 0 if the provider reported no usage
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int


async def request_completion(
    selection: ModelSelection,
    instructions: str,
    entries: Iterable[Entry],
    tools: Sequence[dict[str, Any]],
    *,
    max_tokens: int,
    temperature: float | None = None,
    limits: RequestLimits = BACKGROUND_LIMITS,
) -> ModelReply:
    """Request the next message. Each item of `tools` has `name`, `description` and `parameters_json_schema`."""
    parameters = ModelRequestParameters(
        function_tools=[ToolDefinition(**tool, strict=False) for tool in tools],
        instruction_parts=[messages.InstructionPart(content=instructions)],
    )
    settings = ModelSettings(max_tokens=max_tokens)
    if temperature is not None:
        settings["temperature"] = temperature
        if selection.binding.provider == Binding.Provider.ANTHROPIC:  # later versions of its API have no temperature
            settings["extra_headers"] = {"anthropic-version": "2023-06-01"}
    async with _open_model(selection, limits) as model:
        response = await model_request(
            model, _build_history(entries), model_settings=settings, model_request_parameters=parameters
        )
    cut_off, failure = response.finish_reason == "length", _describe_failure(selection, response)
    if cut_off or failure:  # the tool calls of such a response may be incomplete or unsafe
        response = replace(response, parts=[part for part in response.parts if part.part_kind == "text"])
    return ModelReply(
        text=sanitize_text(response.text or "", 1_000_000),
        tool_calls=[
            ToolCallRequest(call.tool_call_id, call.tool_name, _parse_arguments(call)) for call in response.tool_calls
        ],
        message=messages.ModelMessagesTypeAdapter.dump_python([response], mode="json"),
        cut_off=cut_off,
        failure=failure,
        input_tokens=response.usage.input_tokens,
        output_tokens=response.usage.output_tokens,
        cached_tokens=response.usage.cache_read_tokens,
        cache_write_tokens=response.usage.cache_write_tokens,
    )


async def request_structured_completion(
    selection: ModelSelection, instructions: str, text: str, output_type: type[OutputT]
) -> OutputT:
    async with _open_model(selection, INTERACTIVE_LIMITS) as model:
        agent = Agent(model, output_type=output_type, instructions=instructions)
        result = await agent.run(text, model_settings={"max_tokens": selection.binding.max_output_tokens})
    if failure := _describe_failure(selection, result.response):
        raise UserFacingError(failure, code="model_response_refused")
    return result.output


def _describe_failure(selection: ModelSelection, response: messages.ModelResponse) -> str:
    """Return an error message if `response.finish_reason` is a refusal, a content filter or an error, else ""."""
    if response.finish_reason not in ("content_filter", "error"):
        return ""
    details = response.provider_details or {}
    reason = details.get("finish_reason") or ("refusal" if "refusal" in details else response.finish_reason)
    explanation = f" It said: “{sanitize_text(str(details['refusal']), 300)}”" if details.get("refusal") else ""
    return (
        f"The provider {selection.binding} ({selection.model}) ended its response with the reason “{reason}”, "
        f"so no tool call in that response was made.{explanation}"
    )


@asynccontextmanager
async def _open_model(selection: ModelSelection, limits: RequestLimits) -> AsyncIterator[Model]:
    """Yield a model whose HTTP client enforces the address guard. Convert its exceptions to `UserFacingError`."""
    binding = selection.binding
    settings = OpenAIResponsesModelSettings(
        timeout=limits.timeout_seconds, request_timeout=limits.timeout_seconds, max_retries=limits.max_retries
    )
    # OpenAI retains requests, tool results included, by default. Other compatible servers may reject `store`.
    if binding.provider == Binding.Provider.OPENAI or urlsplit(binding.location).hostname == "api.openai.com":
        settings["openai_store"] = False
    opened = binding.address if binding.host_approved else None
    hooks = {"request": [_filter_headers], "response": [limit_response_size]}
    async with create_http_client(opened=opened, timeout=limits.timeout_seconds, event_hooks=hooks) as http:
        # Without an `api_key`, the client would read the host's key from the environment.
        provider_options: dict[str, Any] = {
            "base_url": binding.location,
            "api_key": binding.key or "none",
            "http_client": http,
        }
        try:
            if binding.provider == Binding.Provider.ANTHROPIC:
                yield AnthropicModel(selection.model, provider=AnthropicProvider(**provider_options), settings=settings)
            elif binding.provider == Binding.Provider.OPENAI:
                yield OpenAIResponsesModel(
                    selection.model, provider=OpenAIProvider(**provider_options), settings=settings
                )
            else:
                # Ollama ignores `max_completion_tokens`, and budgets depend on the limit, so send `max_tokens`.
                legacy_profile = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=False)
                yield OpenAIChatModel(
                    selection.model,
                    provider=OpenAIProvider(**provider_options),
                    profile=legacy_profile,
                    settings=settings,
                )
        except Exception as error:  # the clients raise TypeError and others on unexpected JSON
            cause = _get_root_cause(error)
            reported_error = cause if isinstance(cause, ResultTooLargeError) else error
            description = next(
                text for error_class, text in ERROR_DESCRIPTIONS.items() if isinstance(reported_error, error_class)
            )
            description = description.format(timeout_seconds=limits.timeout_seconds)
            detail = _format_error_detail(cause)
            if binding.key:
                detail = detail.replace(binding.key, SECRET_PLACEHOLDER)
            raise UserFacingError(
                f"The provider {binding} ({selection.model}) {description}: {sanitize_text(detail, 300)}",
                code="model_request_failed",
            ) from error


async def _filter_headers(request: httpx2.Request) -> None:
    for name in set(request.headers) - ALLOWED_HEADERS:
        del request.headers[name]
    request.headers["Accept-Encoding"] = "identity"


def _get_root_cause(error: Exception) -> BaseException:
    """Return the innermost cause of a connection error, which the provider clients wrap several times."""
    cause: BaseException = error
    while isinstance(error, exceptions.ModelConnectionError) and cause.__cause__ and str(cause.__cause__):
        cause = cause.__cause__
    return cause


def _format_error_detail(error: BaseException) -> str:
    if isinstance(error, exceptions.ModelHTTPError):
        detail = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        detail = detail.get("message", detail) if isinstance(detail, dict) else detail
        return f"HTTP {error.status_code}, “{detail}”" if detail else f"HTTP {error.status_code}."
    return str(getattr(error, "message", error)).partition("\n")[0]


def _parse_arguments(call: messages.ToolCallPart) -> dict[str, Any] | None:
    try:
        return call.args_as_dict(raise_if_invalid=True)
    except (ValueError, AssertionError):
        return None


def _build_history(entries: Iterable[Entry]) -> list[messages.ModelMessage]:
    history: list[messages.ModelMessage] = []
    for entry in entries:
        body = entry.body
        if entry.kind == Entry.Kind.MODEL:
            history += [
                message
                for message in messages.ModelMessagesTypeAdapter.validate_python(body["message"])
                if message.parts
            ]
            continue
        part: messages.ModelRequestPart
        if entry.kind == Entry.Kind.PROMPT:
            part = messages.UserPromptPart(body.get("recalled", "") + body["text"])
        else:
            outcome: Any = "success" if entry.is_successful else "failed"
            part = messages.ToolReturnPart(
                body["name"], body.get("text", NO_RESULT_MESSAGE), body["id"], outcome=outcome
            )
        if history and isinstance(last := history[-1], messages.ModelRequest):
            last.parts = [*last.parts, part]
        else:
            history.append(messages.ModelRequest([part]))
    return history
