"""A request's body, read within limits and checked against its model."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..text import strict_json
from .refusals import RefusalError

LARGEST_BODY = 8 << 20
_MOST_STOPS, _LONGEST_STOP = 64, 1024  # each token is compared with them all

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or a large body could make a million errors


class Fields(BaseModel):
    """Unknown fields are passed over, since clients send many, and null stands for the default."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(Fields):
    """What every protocol takes. The library checks the ranges that a protocol leaves open."""

    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=0)
    chat_template_kwargs: dict[str, Any] = {}

    def keywords(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in Body.model_fields if name != "stream"}
        return fields | ({"top_k": 0} if self.top_k == -1 else {})  # vLLM's way to keep all


def stops_of(stop: str | list[str] | None, param: str) -> list[str] | None:
    stops = [text for text in ([stop] if isinstance(stop, str) else stop or []) if text]
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise RefusalError(400, f"{param} may hold {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters", param)
    return stops or None


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Qwen's templates think their hardest unless told otherwise, and refuse a level that they do not know."""
    if effort is None:
        return {}
    level = {"minimal": "low", "low": "low", "medium": "medium"}.get(effort)
    return {"enable_thinking": effort != "none"} | ({"reasoning_effort": level} if level else {})


def text_of(content: Any, param: str, separator: str = "") -> str:
    """Of a string, or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RefusalError(400, f"{param} must be a string or a list of text parts", param)
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            message = f"{param} has a part of type {str(kind)[:50]!r} and no text; this server reads text only"
            raise RefusalError(400, f"{message}, so leave out images, audio and files", param)
    return separator.join(part["text"] for part in content)


def one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Templates take one at the start, and clients may send several."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in messages[:count])}
    return [merged, *messages[count:]] if count > 1 else messages


Kind = TypeVar("Kind", bound=Fields)


def checked(kind: type[Kind], value: Any, where: str = "") -> Kind:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        named = [str(part) for part in first["loc"] if isinstance(part, int) or "[" not in part]
        param = ".".join(part for part in [where, *named] if part not in ("", "str"))[:200]
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise RefusalError(400, f"{param or 'the body'}: {problem}", param or None) from None


async def read(request: Request, kind: type[Kind]) -> Kind:
    too_large = RefusalError(413, f"the body is larger than {LARGEST_BODY >> 20} MiB; send less")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > LARGEST_BODY:
            raise too_large
    try:
        value = strict_json.loads(bytes(data))
    except ValueError as error:
        raise RefusalError(400, f"the body is not acceptable JSON: {error}") from None
    return checked(kind, value)
