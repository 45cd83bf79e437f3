"""How a reply is laid out: where its thinking, its answer and its calls begin and end."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from .call_reader import CallReader
from .calls import Delta
from .scanner import Scan, Scanner
from .schemas import Schema
from .value_grammar import Rules

# Where the prompt leaves the reply: before the model has chosen to think, in a block's header, or within a part.
Start = Literal["open", "header", "thinking", "answer"]
Kind = Literal["markup", "thinking", "answer", "call"]


class Piece(NamedTuple):
    kind: Kind
    text: str


class UnmaskedThinking(NamedTuple):
    """Thinking that no grammar describes. The matcher allows any token in it, and starts its grammar after it."""

    is_open: bool
    opening: str
    closing: str


class Splitter(ABC):
    """Divides a reply's text as it arrives. The pieces add up to the text, and do not depend on how that came."""

    def __init__(self, kind: Kind, thinking_tags: tuple[str, ...]) -> None:
        self.kind, self.thinking_tags = kind, thinking_tags  # the kind of what comes next, unless that is a tag
        self.may_think = True  # now or later
        self._scanner, self._given, self._pieces = Scanner(), 0, list[Piece]()
        self._reading = self._read()

    @property
    def undecided(self) -> str:
        """The text that is in no piece yet."""
        return self._scanner.text[self._given :]

    def push(self, text: str, last: bool = False) -> list[Piece]:
        """Return the pieces that have become certain."""
        self._scanner.feed(text, last)
        next(self._reading, None)
        runs, self._pieces = itertools.groupby(self._pieces, lambda piece: piece.kind), []
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def _give(self, kind: Kind) -> None:
        """Make a piece of the text up to the cursor."""
        scanner = self._scanner
        if scanner.at > self._given:
            self._pieces.append(Piece(kind, scanner.text[self._given : scanner.at]))
        scanner.forget()
        self._given = scanner.at

    @abstractmethod
    def _read(self) -> Scan[None]: ...


class Parser(Protocol):
    """Takes one reply apart. However that is cut into pieces, its parts add up to the same."""

    @property
    def open_call(self) -> CallReader | None:
        """The reader of the call that the reply is in the middle of."""

    @property
    def unread(self) -> str:
        """The text that it has been given, and that reader has not."""

    def may_turn_at(self, data: bytes) -> bool:
        """Return whether a call may begin or end in these next bytes. Others can be parsed later."""

    def deltas(self, text: str, last: bool = False, is_cut: bool = False) -> list[Delta]:
        """Return what has become certain, in order. The `last` text `is_cut` if the model has not ended it."""


class Framing(Protocol):
    @property
    def closing(self) -> str:
        """The text that ends the thinking."""

    @property
    def answer_opening(self) -> str:
        """The text after that which leaves the model no choice but to answer."""

    def splitter(self, start: Start) -> Splitter: ...

    def parser(self, readers: Sequence[type[CallReader]], tools: dict[str, Schema], start: Start) -> Parser: ...

    def start_after(self, prompt: str) -> Start: ...

    def begun(self, thought: str, answer: str) -> str:
        """Spell the start of a reply. One that has only thought goes on thinking."""

    def continued(self, prompt: str, begun: str) -> tuple[str, Start]:
        """Return a prompt that the start of a reply can follow, and where the reply then is."""

    def reply_rule(self, rules: Rules, start: Start, answer: str | None, calls: str | None) -> str:
        """Return the rule for a whole reply, from those for its answer and its calls. It has one of the two."""

    def unmasked_thinking(self, start: Start) -> UnmaskedThinking | None:
        """Return the thinking that the reply's rule leaves out."""
