"""Turn tokens' bytes into text that is safe to show."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence

from .thinking import ThinkingSplitter

_NAMES_THINKING = re.compile(r"</?think")


class TextStream:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(
        self, stops: Sequence[str], thinking: ThinkingSplitter | None = None, spares_thinking: bool = True
    ) -> None:
        """It feeds `thinking`. If it spares that, stop strings apply to the answer, unless they name a <think> tag."""
        self._thinking, self._spares_thinking, self._held, self._shown = thinking, spares_thinking, "", 0
        self._stops = {stop: bool(_NAMES_THINKING.search(stop)) for stop in stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def held_back(self) -> bytes:
        return self._held.encode() + self._decoder.getstate()[0]

    def push(self, data: bytes, last: bool = False) -> str:
        """Return the text that is now certain. With `last`, nothing is held back."""
        new = self._decoder.decode(data, last)
        if self._thinking:
            self._thinking.push(new, last)
        if not self._stops:
            return new
        text = self._held + new
        answer, certain = self._answer_in(text)
        starts = {stop: 0 if anywhere else answer for stop, anywhere in self._stops.items()}
        if found := [(at, stop) for stop, start in starts.items() if (at := text.find(stop, start)) >= 0]:
            (end, self.stop_string), self._held = min(found), ""
            return text[:end]
        for stop, start in () if last else starts.items():
            places = range(max(start, len(text) - len(stop)), certain)
            certain = next((at for at in places if stop.startswith(text[at:])), certain)
        self._held, self._shown = text[certain:], self._shown + certain
        return text[:certain]

    def _answer_in(self, text: str) -> tuple[int, int]:
        """Return where the answer starts in the text that is not yet shown, and how far that is known."""
        thinking = self._thinking
        if thinking is None or not self._spares_thinking:
            return 0, len(text)
        if thinking.answer_start is not None:
            return max(thinking.answer_start - self._shown, 0), len(text)
        if thinking.is_thinking:
            return len(text), len(text)
        return len(text), max(len(text) - thinking.undecided, 0)
