"""Take apart a reply that is a series of blocks. Its tags leave no doubt about what is a call."""

from __future__ import annotations

import logging
import reprlib

from .call_reader import CallReader
from .calls import Delta
from .framing import Piece, Splitter
from .prose import Prose
from .scanner import CutError, MismatchError, Scan, Scanner
from .schemas import Schema

_log = logging.getLogger(__name__)


class _CallBlock:
    """Reads the call in one block. What follows that call in the block is dropped."""

    def __init__(self, reader: type[CallReader], tools: dict[str, Schema], deltas: list[Delta]) -> None:
        self._scanner, self._deltas = Scanner(), deltas
        self.reader = reader(self._scanner, tools, starts_line=True)
        self.reader.is_sure = True
        self._reading = self._read()

    def push(self, text: str, last: bool = False, is_cut: bool = False) -> None:
        self._scanner.feed(text, last, is_cut)
        next(self._reading, None)
        self._deltas += self.reader.deltas
        self.reader.deltas.clear()

    def _read(self) -> Scan[None]:
        try:
            yield from self.reader.read_body()
        except MismatchError:
            if self._scanner.text:
                _log.warning("the model wrote a broken call: %s", reprlib.repr(self._scanner.text))
        except CutError:
            pass


class BlockParser:
    def __init__(self, splitter: Splitter, reader: type[CallReader], tools: dict[str, Schema]) -> None:
        self._splitter, self._reader, self._tools, self._deltas = splitter, reader, tools, list[Delta]()
        self._thought, self._answer = Prose("reasoning", self._deltas), Prose("content", self._deltas)
        self._thought.interrupt()  # a tag has come before it
        self._call: _CallBlock | None = None

    @property
    def open_call(self) -> CallReader | None:
        return self._call.reader if self._call and self._call.reader.is_open else None

    @property
    def unread(self) -> str:
        return self._splitter.undecided

    def may_turn_at(self, data: bytes) -> bool:
        is_between_parts = self._splitter.kind == "markup" or bool(self.unread)
        return bool(self._tools) and (is_between_parts or b"<" in data or b"}" in data)

    def deltas(self, text: str, last: bool = False, is_cut: bool = False) -> list[Delta]:
        for piece in self._splitter.push(text, last):
            self._take(piece)
        if last:
            self._end_call(is_cut)
            self._answer.end()
        deltas = self._deltas.copy()
        self._deltas.clear()
        return deltas

    def _take(self, piece: Piece) -> None:
        if piece.kind == "call":
            self._answer.interrupt()
            self._call = self._call or _CallBlock(self._reader, self._tools, self._deltas)
            self._call.push(piece.text)
            return
        self._end_call(is_cut=False)
        if piece.kind == "thinking":
            self._answer.interrupt()
            self._thought.say(piece.text)
        elif piece.kind == "answer":
            self._answer.say(piece.text)

    def _end_call(self, is_cut: bool) -> None:
        if self._call:
            self._call.push("", last=True, is_cut=is_cut)
            self._call = None
