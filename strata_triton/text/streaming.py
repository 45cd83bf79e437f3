"""Turn tokens' bytes into text that is safe to show."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from .framing import Splitter


class TextStream:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(self, stops: Sequence[str], splitter: Splitter | None = None, spares_thinking: bool = True) -> None:
        """It feeds the `splitter`. If it spares the thinking, stop strings apply only to answers and calls.

        Those that name a tag of the thinking still apply anywhere.
        """
        self._splitter, self._held = splitter, ""
        tags = splitter.thinking_tags if splitter and spares_thinking else ("",)
        self._stops = {stop: any(tag in stop for tag in tags) for stop in stops}  # whether each applies anywhere
        self._answers: list[tuple[int, int]] = []  # their spans, counted from the start of the held text
        self._divided = 0  # how far the splitter has come, counted likewise
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def held_back(self) -> bytes:
        return self._held.encode() + self._decoder.getstate()[0]

    @property
    def has_half_a_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, data: bytes, last: bool = False) -> str:
        """Return the text that is now certain. With `last`, nothing is held back."""
        new = self._decoder.decode(data, last)
        pieces = self._splitter.push(new, last) if self._splitter else []
        if not self._stops:
            return new
        text = self._held + new
        for kind, piece in pieces:
            self._note(len(piece), is_answer=kind in ("answer", "call"))
        if found := self._found_in(text):
            (end, self.stop_string), self._held = min(found), ""
            return text[:end]
        certain = len(text) if last else self._certain_in(text)
        self._held, self._divided = text[certain:], self._divided - certain
        self._answers = [(max(start - certain, 0), end - certain) for start, end in self._answers if end > certain]
        return text[:certain]

    def _note(self, length: int, is_answer: bool) -> None:
        start, self._divided = self._divided, self._divided + length
        if is_answer:
            goes_on = self._answers and self._answers[-1][1] == start
            self._answers.append((self._answers.pop()[0] if goes_on else max(start, 0), max(self._divided, 0)))

    def _found_in(self, text: str) -> list[tuple[int, str]]:
        return [
            (at, stop)
            for stop, anywhere in self._stops.items()
            for start, end in ([(0, len(text))] if anywhere else self._answers)
            if (at := text.find(stop, start, end)) >= 0
        ]

    def _certain_in(self, text: str) -> int:
        """Return how much of the text no stop string can start in."""
        certain = answer = len(text)
        if self._splitter and self._splitter.kind != "thinking":  # what is undecided may be part of an answer
            certain = answer = max(self._divided, 0)
            if self._answers and self._answers[-1][1] == self._divided:
                answer = self._answers[-1][0]
        for stop, anywhere in self._stops.items():
            decided = text if anywhere else text[: max(self._divided, 0)]
            places = range(max(0 if anywhere else answer, len(decided) - len(stop)), certain)
            certain = next((at for at in places if stop.startswith(decided[at:])), certain)
        return certain
