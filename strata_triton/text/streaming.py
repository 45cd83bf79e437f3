"""Turn tokens' bytes into text that is safe to show."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half a character, and anything that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.stopped = False

    def push(self, data: bytes, last: bool = False) -> str:
        """The text that is now certain. With `last`, nothing is held back."""
        text = self._held + self._decoder.decode(data, last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = len(text) if last else next(undecided, len(text))
        self._held = text[certain:]
        return text[:certain]
