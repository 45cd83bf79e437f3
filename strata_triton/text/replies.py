"""Take a reply apart, as it arrives, into thinking, content and tool calls."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..support.errors import ArgumentError
from .calls import CLOSE, GRANITE_OPEN, OPEN, ToolCall, UnfinishedError, parse_calls
from .tools import Tool, checked_tools, parameters_of

THINK, END_THINK = "<think>", "</think>"
_OPENERS = (OPEN, GRANITE_OPEN)
_TAGS: dict[tuple[str, ...], re.Pattern[str]] = {
    tags: re.compile("|".join(map(re.escape, tags))) for tags in (_OPENERS, (END_THINK,))
}
_VISIBLE = re.compile(r"\S")
_MOST_ATTEMPTS = 256  # to parse a call. Each may read all the text, so this keeps the time linear.


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """However a reply is cut into pieces, its parts add up to the same.

    Only calls to `tools` are taken as calls. `thinking` says that the prompt has already opened a <think>.
    """

    def __init__(self, tools: Sequence[Tool] | None = None, thinking: bool = False) -> None:
        self._parameters = parameters_of(checked_tools(() if tools is None else tools))
        self._thinking, self._started = thinking, False
        self._text, self._at = "", 0  # what is held back, from `_at` on
        self._body: int | None = None  # where the open call's text starts
        self._searched = self._attempts = 0  # how far that has no closing tag
        self._skips_space, self._has_content, self._after_call = thinking, False, False

    def push(self, text: str, last: bool = False) -> Parts:
        """What has become certain. A call comes whole, once it is closed. With `last`, nothing is held back."""
        if not isinstance(text, str):
            raise ArgumentError(f"the text to parse must be a str, not {type(text).__name__}")
        self._text += text
        parts = Parts()
        if self._started or self._start(last):
            while (self._thought if self._thinking else self._content if self._body is None else self._call)(
                parts, last
            ):
                pass
        if self._body is None:
            self._text, self._at = self._text[self._at :], 0
        return parts

    def _start(self, last: bool) -> bool:
        rest = self._text.lstrip()
        if rest.startswith(THINK):
            self._text, self._thinking, self._skips_space = rest[len(THINK) :], True, True
        elif THINK.startswith(rest) and not last:
            return False
        self._started = True
        return True

    def _take(self, end: int, holds_space: bool) -> str:
        piece = self._text[self._at : end]
        piece = piece.rstrip() if holds_space else piece
        self._at += len(piece)
        if self._skips_space:
            piece = piece.lstrip()
            self._skips_space = not piece
        return piece

    def _find(self, tags: tuple[str, ...], last: bool) -> tuple[int, int | None]:
        """Where the next tag starts, or may yet, and where it ends."""
        if found := _TAGS[tags].search(self._text, self._at):
            return found.span()
        start = self._text.rfind("<", self._at)
        is_partial = start >= 0 and not last and any(tag.startswith(self._text[start:]) for tag in tags)
        return start if is_partial else len(self._text), None

    def _thought(self, parts: Parts, last: bool) -> bool:
        start, end = self._find((END_THINK,), last)
        parts.reasoning += self._take(start, holds_space=True)
        if end is not None:
            self._at, self._thinking, self._skips_space = end, False, True
        return end is not None

    def _say(self, parts: Parts, end: int, holds_space: bool) -> None:
        if piece := self._take(end, holds_space):
            parts.content += piece
            self._has_content, self._after_call = True, False

    def _content(self, parts: Parts, last: bool) -> bool:
        if not self._parameters:
            self._say(parts, len(self._text), holds_space=False)
            return False
        start, self._body = self._find(_OPENERS, last)
        self._say(parts, start, holds_space=True)
        if self._body is not None:
            self._searched = self._body
        elif last and not self._after_call:
            self._say(parts, start, holds_space=False)
        return self._body is not None

    def _call(self, parts: Parts, last: bool) -> bool:
        assert self._body is not None
        text, first = self._text, _VISIBLE.search(self._text, self._body)
        if self._attempts >= _MOST_ATTEMPTS or (first and first[0] not in "{[<"):
            return self._give_up(parts)
        close = text.find(CLOSE, self._searched)
        if close < 0 and not last:
            self._searched = max(self._searched, len(text) - len(CLOSE))
            return False
        end = len(text) if close < 0 else close
        self._attempts += 1
        try:
            calls, rest = parse_calls(text[self._body : end], self._parameters)
        except UnfinishedError:  # that tag was part of an argument
            self._searched = end + len(CLOSE)
            return close >= 0 or self._give_up(parts)
        except ValueError:
            return self._give_up(parts)
        if CLOSE.startswith(rest.strip()):
            self._at = end + len(CLOSE) * (close >= 0)
        elif close < 0 or rest.lstrip().startswith(_OPENERS):  # Granite closes no call, and others may forget to
            self._at = end - len(rest)
        else:
            return self._give_up(parts)
        parts.tool_calls += calls
        self._body, self._after_call, self._skips_space = None, True, not self._has_content
        return True

    def _give_up(self, parts: Parts) -> bool:
        """The opening tag was text. What follows it is read again."""
        assert self._body is not None
        self._say(parts, self._body, holds_space=False)
        self._body = None
        return True
