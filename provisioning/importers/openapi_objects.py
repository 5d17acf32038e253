"""The parts of an OpenAPI document that tools are made from. Every other key is ignored."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field

from catalog.definitions import FORM_MEDIA_TYPE, MULTIPART_MEDIA_TYPE
from core.exceptions import UserFacingError


class ServerObject(BaseModel):
    url: str
    variables: dict[str, dict[str, Any]] = {}

    def __str__(self) -> str:
        return re.sub(r"\{([^}]*)\}", lambda match: str(self.variables.get(match[1], {}).get("default", "")), self.url)


class Encoding(BaseModel):
    style: str | None = None
    explode: bool | None = None
    content_type: str | None = Field(default=None, alias="contentType", exclude=True)


class MediaType(BaseModel):
    schema_object: Any = Field({}, alias="schema")
    encoding: dict[str, Encoding] = {}


class Parameter(Encoding):
    name: str
    location: Literal["path", "query", "header", "cookie"] = Field(alias="in")
    description: str | None = None
    required: bool = False
    schema_object: Any = Field({}, alias="schema")
    content: dict[str, MediaType] = {}


class RequestBody(BaseModel):
    description: str | None = None
    required: bool = False
    content: dict[str, MediaType]

    def select_media_type(self) -> tuple[str, MediaType]:
        """Return the content type to send and its media type object, preferring JSON to a form."""
        media_by_type = {
            content_type.partition(";")[0].strip().lower(): media for content_type, media in self.content.items()
        }
        json_types = (
            content_type
            for content_type in media_by_type
            if re.fullmatch(r"application/([\w.-]+\+)?json|\*/\*", content_type, re.ASCII)
        )
        content_type = next(json_types, FORM_MEDIA_TYPE if FORM_MEDIA_TYPE in media_by_type else MULTIPART_MEDIA_TYPE)
        if content_type not in media_by_type:
            raise UserFacingError(
                f"its body is {', '.join(media_by_type) or 'of no type'}; only JSON and form bodies can be sent",
                code="unsupported_content_type",
            )
        return content_type.replace("*/*", "application/json"), media_by_type[content_type]


class SecurityScheme(BaseModel):
    type: str
    scheme: str = ""
    name: str = ""
    location: Literal["header", "query", "cookie"] = Field("header", alias="in")


class PathItem(BaseModel):
    parameters: list[Any] = []
    servers: list[ServerObject] = []


class Operation(PathItem):
    name: str | None = Field(None, alias="operationId")
    summary: str | None = None
    description: str | None = None
    body: Any = Field(None, alias="requestBody")
    security: list[dict[str, Any]] | None = None


class Info(BaseModel):
    title: str = ""


class Components(BaseModel):
    schemes: dict[str, Any] = Field({}, alias="securitySchemes")


class OpenApiRoot(BaseModel):
    info: Info = Info()
    servers: list[ServerObject] = []
    paths: dict[str, Any] = {}
    components: Components = Field(default_factory=lambda: Components.model_validate({}))
    security: list[dict[str, Any]] = []
