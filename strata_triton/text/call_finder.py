"""Tell the calls in a reply's thinking or answer from its prose, which may mention or quote them."""

from __future__ import annotations

import contextlib
import logging
import re
import reprlib
from collections.abc import Sequence
from typing import Literal

from .call_reader import CallReader
from .calls import Delta
from .prose import Prose
from .scanner import CutError, MismatchError, Scan, Scanner
from .schemas import Schema

_log = logging.getLogger(__name__)

_PROSE = re.compile(r"[^<{]*")  # no call starts with one of these
_FENCES = ("```", "~~~")
_LONGEST_AFTERTHOUGHT = 200  # visible characters after a call in the thinking; with more, the model has gone on


class _Markdown:
    """Follows prose far enough to know whether it is in code, and at the start of a line."""

    def __init__(self) -> None:
        self._fenced, self._line_start, self._backticks = False, "", 0

    @property
    def starts_line(self) -> bool:
        return not self._line_start

    @property
    def is_in_code(self) -> bool:
        return self._fenced or self._backticks % 2 == 1

    def follow(self, text: str) -> None:
        for index, line in enumerate(text.split("\n")):
            if index:
                self._fenced ^= self._line_start in _FENCES and self._backticks < 6  # with six it closes at once
                self._line_start, self._backticks = "", 0
            self._line_start = (self._line_start + line).lstrip()[:3]
            self._backticks += line.count("`")


class CallFinder:
    """A call in the thinking or in Markdown code is in doubt: it counts only if the reply ends with it."""

    def __init__(
        self,
        kind: Literal["reasoning", "content"],
        readers: Sequence[type[CallReader]],
        tools: dict[str, Schema],
        deltas: list[Delta],
    ) -> None:
        """The last of the `readers` takes whatever the others do not claim."""
        self._kind, self._readers, self._tools, self._deltas = kind, readers, tools, deltas
        self._claimed = [tag for reader in readers[:-1] for tag in reader.openers]
        self._said = Prose(kind, deltas)
        self._scanner, self._markdown = Scanner(), _Markdown()
        self._reading = self._read()
        self.reader: CallReader | None = None  # of a block that is being read, and is not in doubt

        self._doubtful: list[tuple[str, list[Delta]]] = []  # text, with its deltas if it is a block of calls
        self._said_since = self._patience = 0  # visible characters after those calls, and the most there may be

    def push(self, text: str, last: bool = False, is_cut: bool = False) -> None:
        self._scanner.feed(text, last, is_cut)
        next(self._reading, None)
        if self.reader and self.reader.is_sure and self.reader.deltas:
            self._pass_on(self.reader.deltas)

    def settle(self, as_calls: bool) -> None:
        """Decide what the calls in doubt are."""
        doubtful, self._doubtful = self._doubtful, []
        for text, deltas in doubtful:
            if as_calls and deltas:
                self._pass_on(deltas)
            else:
                self._said.say(text)

    def end(self, as_calls: bool) -> None:
        self.settle(as_calls)
        self._said.end()

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        with contextlib.suppress(CutError):
            while True:
                scanner.forget()
                yield from scanner.span(_PROSE, self._prose)
                if not (yield from scanner.peek()):
                    return
                yield from self._block()

    def _reader_type(self) -> Scan[type[CallReader]]:
        scanner, start = self._scanner, self._scanner.at
        with contextlib.suppress(CutError):  # the last reader comes upon the cut again
            if self._claimed and (yield from scanner.sees(*self._claimed)):
                for reader in self._readers[:-1]:
                    is_its = yield from reader.begins(scanner, self._tools)
                    scanner.at = start
                    if is_its:
                        return reader
        scanner.at = start
        return self._readers[-1]

    def _block(self) -> Scan[None]:
        """Read what may be a block of calls, or else at least one character of prose."""
        scanner, start, markdown = self._scanner, self._scanner.at, self._markdown
        reader = (yield from self._reader_type())(scanner, self._tools, markdown.starts_line)
        is_doubtful = self._kind == "reasoning" or markdown.is_in_code
        self.reader, is_whole = None if is_doubtful else reader, False
        try:
            yield from reader.read()
            is_whole = True
        except MismatchError:
            if reader.is_sure and not is_doubtful:
                yield from reader.skip_rest()
                _log.warning("the model wrote a broken call: %s", reprlib.repr(scanner.text[start : scanner.at]))
        except CutError:
            scanner.at, begun = len(scanner.text), scanner.text[start:]
            may_be_tag = markdown.starts_line and begun[0] == "<" and len(begun) > 1
            reader.is_sure |= begun.startswith(reader.openers) or may_be_tag
        self.reader, scanner.at = None, max(scanner.at, start + 1)

        if reader.is_sure and not is_doubtful:
            self._pass_on(reader.deltas)
            markdown.follow("\n")
        elif is_whole:
            if self._said_since:
                self.settle(as_calls=False)
            self._said_since, self._patience = 0, 0 if markdown.is_in_code else _LONGEST_AFTERTHOUGHT
            self._doubtful.append((scanner.text[start : scanner.at], reader.deltas))
        else:
            self._prose(scanner.text[start : scanner.at])

    def _pass_on(self, deltas: list[Delta]) -> None:
        self._deltas += deltas
        deltas.clear()
        self._said.interrupt()

    def _prose(self, text: str) -> None:
        self._markdown.follow(text)
        if not self._doubtful:
            self._said.say(text)
            return
        self._doubtful.append((text, []))
        self._said_since += len("".join(text.split()))
        if self._said_since > self._patience:
            self.settle(as_calls=False)
