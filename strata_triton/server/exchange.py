"""What a protocol makes of a request, and how it writes the reply."""

from __future__ import annotations

import enum
import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

from ..api import Chunk, Completion, Prompt
from .refusals import RefusalError

KEEP_ALIVE_COMMENT = ": keep-alive\n\n"


class Unset(enum.Enum):
    """A keyword's value that sets the server's flag aside, as llama-server's -1 does."""

    UNSET = enum.auto()


class ReplyStart(NamedTuple):
    """What a client has written of the reply. One that has only thought goes on thinking."""

    thought: str
    answer: str


@dataclass(frozen=True)
class Ask:
    prompts: Sequence[Prompt]
    keywords: dict[str, Any]  # of `Model.stream`; None leaves one to the server's flags
    streams: bool
    reply_start: ReplyStart | None = None
    n: int = 1  # choices for each prompt; they are numbered through the prompts
    ignores_end: bool = False  # the model may not end its turn
    lists_prompt_logprobs: bool = False  # in vLLM's field, which `echo` does not ask for
    reports_progress: bool = False  # its stream tells how far the prompt has been read, and ends with its speeds


class Progress(NamedTuple):
    """How far a prompt has been read, in tokens."""

    total: int = 0
    cached: int = 0
    read: int = 0  # the cached ones included
    seconds: float = 0.0  # since the model began it


class Writer(Protocol):
    """Of one request's choices: whole, or as server-sent events."""

    def whole(self, completions: list[Completion]) -> dict[str, Any]: ...

    def opening(self, prompt_tokens: int) -> Iterable[str]: ...

    def events(self, index: int, chunk: Chunk) -> Iterable[str]: ...

    def keep_alive(self) -> str: ...

    def failure(self, refusal: RefusalError) -> str: ...


def event(data: dict[str, Any], name: str | None = None) -> str:
    """In ASCII, since some clients take U+2028 for the end of a line."""
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def arguments_so_far(text: str, with_open_string: bool = False) -> dict[str, Any]:
    """Return what is whole of a call's arguments, whose JSON may have been cut short."""
    return dict(from_json(text or "{}", allow_partial="trailing-strings" if with_open_string else True))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
