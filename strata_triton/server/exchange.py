"""What a protocol makes of a request, and how it writes the reply."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..api import Chunk, Completion, Prompt
from .refusals import RefusalError


@dataclass(frozen=True)
class Ask:
    prompts: Sequence[Prompt]
    keywords: dict[str, Any]  # of `Model.stream`; None leaves one to the server's flags
    streams: bool
    reply_start: str = ""
    n: int = 1  # choices for each prompt; they are numbered through the prompts


class Writer(Protocol):
    """Of one request's choices: whole, or as server-sent events."""

    keep_alive: str

    def whole(self, completions: list[Completion]) -> dict[str, Any]: ...

    def opening(self, prompt_tokens: int) -> Iterable[str]: ...

    def events(self, index: int, chunk: Chunk) -> Iterable[str]: ...

    def failure(self, refusal: RefusalError) -> str: ...


def event(data: dict[str, Any], name: str | None = None) -> str:
    """In ASCII, since some clients take U+2028 for the end of a line."""
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
