"""Pass on a reply's thinking or content, without the blanks that only set it off from another part."""

from __future__ import annotations

from typing import Literal

from .calls import Delta


class Prose:
    def __init__(self, kind: Literal["reasoning", "content"], deltas: list[Delta]) -> None:
        self._kind, self._deltas = kind, deltas
        self._blanks = ""  # they are dropped if another part follows
        self._has_said = self._is_interrupted = False

    def say(self, text: str) -> None:
        if not (visible := text.rstrip()):
            self._blanks += text
            return
        said, self._blanks = self._blanks + visible, text[len(visible) :]
        self._deltas.append(Delta(self._kind, said.lstrip() if self._is_interrupted and not self._has_said else said))
        self._has_said, self._is_interrupted = True, False

    def interrupt(self) -> None:
        """Note that another part of the reply stands here."""
        self._blanks, self._is_interrupted = "", True

    def end(self) -> None:
        if self._blanks and self._kind == "content" and not self._is_interrupted:
            self._deltas.append(Delta("content", self._blanks))
        self._blanks = ""
