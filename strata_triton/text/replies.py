"""Take a reply apart, as it arrives, into thinking, content and tool calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..support.errors import ArgumentError
from .calls import Delta, ToolCall
from .formats import FORMATS, READERS_IN_TEXT
from .framing import Parser
from .thinking import ThinkTags
from .tools import Tool, checked_tools, parameters_of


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
    """Reads a reply in any format. However that is cut into pieces, its parts add up to the same.

    Only calls to `tools` are taken as calls. `thinking` says that the prompt has already opened a <think>.
    Only `push` is public.
    """

    def __init__(self, tools: Sequence[Tool] | None = None, thinking: bool = False) -> None:
        self._tools = parameters_of(checked_tools(() if tools is None else tools))
        self._parser = ThinkTags().parser(READERS_IN_TEXT, self._tools, "thinking") if thinking else None
        self._start = ""  # of the reply, while that does not yet tell its format

    def push(self, text: str, last: bool = False) -> Parts:
        """Return what has become certain. A call comes whole, once it is closed. With `last`, nothing is held back."""
        if not isinstance(text, str):
            raise ArgumentError(f"the text to parse must be a str, not {type(text).__name__}")
        return Parts.of(self.deltas(text, last))

    def deltas(self, text: str, last: bool = False, is_cut: bool = False) -> list[Delta]:
        """As `push`, but in order, and with calls in pieces. The `last` text `is_cut` if the model has not ended it."""
        if not self._parser:
            self._start = text = self._start + text
            self._parser = self._parser_for(text, last)
        return merged(self._parser.deltas(text, last, is_cut)) if self._parser else []

    def _parser_for(self, start: str, last: bool) -> Parser | None:
        """A reply in blocks shows that at its start."""
        for kind in FORMATS:
            if start.startswith(kind.first_tags):
                return kind("").parser(self._tools, "open")
        if not last and any(tag.startswith(start) for kind in FORMATS for tag in kind.first_tags):
            return None
        return ThinkTags().parser(READERS_IN_TEXT, self._tools, "open")
