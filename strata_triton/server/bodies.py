"""A request's body, read within limits and checked against its model."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..text import strict_json
from ..text.efforts import EFFORTS
from .exchange import Unset
from .refusals import RefusalError

LARGEST_BODY = 32 << 20  # an agent's history may hold pictures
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


_BUDGET_NAMES = AliasChoices(
    "thinking_budget",
    "thinking_budget_tokens",  # llama-server's two
    "reasoning_budget",
    "thinking_token_budget",  # vLLM's
    AliasPath("thinking", "budget_tokens"),  # Anthropic's
    AliasPath("reasoning", "max_tokens"),  # OpenRouter's
)
MOST_TOKENS_NAMES = AliasChoices("max_tokens", "n_predict")


def limit_of(given: int | None) -> int | Unset | None:
    """To llama-server, a negative limit is none."""
    return Unset.UNSET if given is not None and given < 0 else given


class Body(Fields):
    """What every protocol takes. The library checks the ranges that a protocol leaves open."""

    model_config = ConfigDict(strict=True, extra="allow")

    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=-1, validation_alias=MOST_TOKENS_NAMES)
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=_BUDGET_NAMES)
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def keywords(self, variables: dict[str, Any] | None = None) -> dict[str, Any]:
        """`variables` are what the protocol's own fields give the template. A prompt without one has None."""
        plain = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        keywords = {name: getattr(self, name) for name in plain} | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": Unset.UNSET if self.seed == -1 else self.seed,
            "max_tokens": limit_of(self.max_tokens),
            "thinking_budget": limit_of(self.thinking_budget),
        }
        switch = {} if variables is None or self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return keywords | {"chat_template_kwargs": (variables or {}) | switch | self.chat_template_kwargs}


def stops_of(stop: str | list[str] | None, param: str) -> list[str] | None:
    stops = [text for text in ([stop] if isinstance(stop, str) else stop or []) if text]
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise RefusalError(400, f"{param} may hold {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters", param)
    return stops or None


def effort_variables(effort: str | None) -> dict[str, Any]:
    """The library fits the effort to the template. One that it does not know leaves the template's default."""
    if effort is None:
        return {}
    return {"enable_thinking": effort != "none"} | ({"reasoning_effort": effort} if effort in EFFORTS else {})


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
    return checked(kind, await read_json(request))


async def read_json(request: Request) -> Any:
    too_large = RefusalError(413, f"the body is larger than {LARGEST_BODY >> 20} MiB; send less")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > LARGEST_BODY:
            raise too_large
    try:
        return strict_json.loads(bytes(data))
    except ValueError as error:
        raise RefusalError(400, f"the body is not acceptable JSON: {error}") from None
