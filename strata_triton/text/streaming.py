"""Turn tokens' bytes into text that is safe to show."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, data: bytes, last: bool = False) -> str:
        """The text that is now certain. With `last`, nothing is held back."""
        text = self._held + self._decoder.decode(data, last)
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            (end, self.stop_string), self._held = min(found), ""
            return text[:end]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = len(text) if last else next(undecided, len(text))
        self._held = text[certain:]
        return text[:certain]
