"""A cursor over text that arrives in pieces, for parsers that are written as generators."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Scan = Generator[None, None, Result]  # it yields whenever it needs more text

BEFORE_TAG = re.compile(r"[^<]*")
_BLANKS = re.compile(r"\s*")


class MismatchError(Exception):
    """The text is not what the parser is reading it as."""


class CutError(Exception):
    """The text was cut short before the parser could tell."""


class Scanner:
    """Each method waits until its answer is certain, so a parse does not depend on how the text was divided."""

    def __init__(self) -> None:
        self.text, self.at = "", 0
        self._has_ended = self._is_cut = False

    def feed(self, text: str, last: bool = False, is_cut: bool = False) -> None:
        """Add text. If the `last` piece `is_cut`, more was meant to follow."""
        self.text += text
        self._has_ended, self._is_cut = last, is_cut

    def forget(self) -> None:
        """Drop the text before the cursor, once that is most of it."""
        if 2 * self.at > len(self.text):
            self.text, self.at = self.text[self.at :], 0

    def _more(self) -> Scan[bool]:
        if self._is_cut:
            raise CutError
        if self._has_ended:
            return False
        yield
        return True

    def peek(self) -> Scan[str]:
        """Return the next character, or "" at the end."""
        while self.at == len(self.text) and (yield from self._more()):
            pass
        return self.text[self.at : self.at + 1]

    def sees(self, *words: str) -> Scan[str]:
        """Return the word that comes next, or "" if it is none of these."""
        while not self.text.startswith(words, self.at):
            if not any(word.startswith(self.text[self.at : self.at + len(word)]) for word in words):
                return ""
            if not (yield from self._more()):
                return ""
        return next(word for word in words if self.text.startswith(word, self.at))

    def takes(self, *words: str) -> Scan[str]:
        """As `sees`, and move past the word."""
        word = yield from self.sees(*words)
        self.at += len(word)
        return word

    def expect(self, *words: str) -> Scan[str]:
        if not (word := (yield from self.takes(*words))):
            raise MismatchError
        return word

    def ends_or_sees(self, *words: str) -> Scan[bool]:
        return not (yield from self.peek()) or bool((yield from self.sees(*words)))

    def span(self, run: re.Pattern[str], emit: Callable[[str], object] | None = None) -> Scan[str]:
        """Move past a run of some class of characters, and return it. `emit` gets its pieces as they come."""
        start = self.at
        while True:
            match = run.match(self.text, self.at)
            assert match
            self.at = match.end()
            if emit and match[0]:
                emit(match[0])
            if self.at < len(self.text) or not (yield from self._more()):
                return self.text[start : self.at]

    def blanks(self) -> Scan[str]:
        return self.span(_BLANKS)
