"""Take apart a reply that thinks once and then answers, and whose calls stand in its text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .call_finder import CallFinder
from .call_reader import CallReader
from .calls import Delta
from .framing import Splitter
from .schemas import Schema

_BRACKET = re.compile(rb"[<>{}\]]")


class TagParser:
    unread = ""

    def __init__(self, splitter: Splitter, readers: Sequence[type[CallReader]], tools: dict[str, Schema]) -> None:
        self._splitter, self._tools, self._deltas = splitter, tools, list[Delta]()
        self._thought = CallFinder("reasoning", readers, tools, self._deltas)
        self._answer = CallFinder("content", readers, tools, self._deltas)
        self._has_answered = False

    @property
    def open_call(self) -> CallReader | None:
        reader = self._answer.reader
        return reader if reader and reader.is_open else None

    def may_turn_at(self, data: bytes) -> bool:
        reader = self._answer.reader
        return bool(self._tools) and bool(_BRACKET.search(data) or (reader and not reader.is_open))

    def deltas(self, text: str, last: bool = False, is_cut: bool = False) -> list[Delta]:
        parts = dict(self._splitter.push(text, last))
        thought, answer = parts.get("thinking", ""), parts.get("answer", "")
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
        deltas = self._deltas.copy()
        self._deltas.clear()
        return deltas
