"""Take a reply apart, as it arrives, into thinking, content and tool calls."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..support.errors import ArgumentError
from .call_finder import CallFinder
from .call_reader import CallReader
from .calls import Delta, ToolCall
from .thinking import ThinkingSplitter
from .tools import Tool, checked_tools, parameters_of

_BRACKET = re.compile(rb"[<>{}\]]")


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @classmethod
    def of(cls, deltas: Iterable[Delta]) -> Parts:
        parts = cls()
        for kind, text, call in deltas:
            if kind == "reasoning":
                parts.reasoning += text
            elif kind == "content":
                parts.content += text
            elif call:
                parts.tool_calls.append(call)
        return parts


def merged(deltas: Iterable[Delta]) -> list[Delta]:
    """Join each run of reasoning, content or arguments."""
    joined: list[Delta] = []
    for kind, group in itertools.groupby(deltas, lambda delta: delta.kind):
        run = list(group)
        joined += run if kind in ("name", "end") else [Delta(kind, "".join(delta.text for delta in run))]
    return joined


class ReplyParser:
    """However a reply is cut into pieces, its parts add up to the same. Only `push` is public.

    Only calls to `tools` are taken as calls. `thinking` says that the prompt has already opened a <think>.
    """

    def __init__(self, tools: Sequence[Tool] | None = None, thinking: bool = False) -> None:
        self._tools = parameters_of(checked_tools(() if tools is None else tools))
        self._splitter, self._deltas = ThinkingSplitter(thinking), list[Delta]()
        self._thought = CallFinder("reasoning", self._tools, self._deltas)
        self._answer = CallFinder("content", self._tools, self._deltas)
        self._has_answered = False

    @property
    def open_call(self) -> CallReader | None:
        """The reader of the call that the answer is in the middle of."""
        reader = self._answer.reader
        return reader if reader and reader.is_open else None

    def may_turn_at(self, data: bytes) -> bool:
        """Return whether a call may begin or end in these next bytes. Others can be parsed later."""
        reader = self._answer.reader
        return bool(self._tools) and bool(_BRACKET.search(data) or (reader and not reader.is_open))

    def push(self, text: str, last: bool = False) -> Parts:
        """Return what has become certain. A call comes whole, once it is closed. With `last`, nothing is held back."""
        if not isinstance(text, str):
            raise ArgumentError(f"the text to parse must be a str, not {type(text).__name__}")
        return Parts.of(self.deltas(text, last))

    def deltas(self, text: str, last: bool = False, is_cut: bool = False) -> list[Delta]:
        """As `push`, but in order, and with calls in pieces. The `last` text `is_cut` if the model has not ended it."""
        thought, answer = self._splitter.push(text, last)
        if not self._has_answered:
            self._has_answered = bool(answer)
            self._thought.push(thought, last or self._has_answered, is_cut and not answer)
            if last or answer:
                self._thought.end(as_calls=not (answer or is_cut))
        if self._tools and self._has_answered:
            self._answer.push(answer, last, is_cut)
            if last:
                self._answer.end(as_calls=not is_cut)
        elif answer:
            self._deltas.append(Delta("content", answer))
        deltas = merged(self._deltas)
        self._deltas.clear()
        return deltas
