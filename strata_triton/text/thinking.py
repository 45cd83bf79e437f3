"""Divide a reply's text, as it arrives, into its thinking and its answer."""

from __future__ import annotations

from .scanner import BEFORE_TAG, Scan, Scanner

THINK, END_THINK = "<think>", "</think>"


class ThinkingSplitter:
    """The tags belong to neither part, and nor do the blanks that follow them."""

    def __init__(self, thinking: bool) -> None:
        """`thinking` says that the prompt has already opened a <think>."""
        self.is_thinking, self._has_thought = thinking, False
        self.answer_start: int | None = None  # in the whole text, once that is known
        self._scanner, self._length, self._thought = Scanner(), 0, list[str]()
        self._reading = self._read()

    @property
    def undecided(self) -> int:
        """The number of characters at the end that may be the answer's first, or else lead to a tag."""
        return len(self._scanner.text) - self._scanner.at if self._has_thought else self._length

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """Return the thinking and the answer that have become certain."""
        if self.answer_start is not None:
            return "", text
        scanner, answer = self._scanner, ""
        scanner.feed(text, last)
        self._length += len(text)
        if next(self._reading, True):
            answer = scanner.text[scanner.at :]
            self.answer_start = self._length - len(answer)
        thought = "".join(self._thought)
        self._thought.clear()
        return thought, answer

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        yield from scanner.blanks()
        while (yield from scanner.takes(THINK)):
            self.is_thinking = True
            yield from scanner.blanks()
        if not self.is_thinking:
            scanner.at = 0
            return
        while True:
            yield from scanner.span(BEFORE_TAG, self._thought.append)
            if (yield from scanner.ends_or_sees(END_THINK)):
                break
            self._thought.append((yield from scanner.takes("<")))
            scanner.forget()
        self.is_thinking, self._has_thought = False, True
        while (yield from scanner.takes(END_THINK)):
            yield from scanner.blanks()
