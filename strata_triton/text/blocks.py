"""Replies that are a series of blocks, whose tags say whether each is thinking, an answer or a call."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .block_parser import BlockParser
from .call_reader import CallReader
from .framing import Kind, Parser, Piece, Splitter, Start, UnmaskedThinking
from .scanner import Scan
from .schemas import Schema
from .value_grammar import ANY_TEXT, Rules, choice


@dataclass(frozen=True)
class State:
    """A place in a reply. The longest tag that comes next leads to another state, and an empty tag always fits."""

    kind: Kind
    tags: Mapping[str, str]

    @functools.cached_property
    def longest_first(self) -> list[str]:
        return sorted(filter(None, self.tags), key=len, reverse=True)

    @functools.cached_property
    def before_tag(self) -> re.Pattern[str]:
        return re.compile(f"[^{re.escape(''.join({tag[0] for tag in self.longest_first}))}]*")


class BlockSplitter(Splitter):
    """The tags are markup. A call's first piece comes as soon as its tag does, and may be empty."""

    def __init__(self, states: Mapping[str, State], start: Start, thinking_tags: tuple[str, ...]) -> None:
        self._states, self._state = states, states[start]
        super().__init__(self._state.kind, thinking_tags)

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        while True:
            state = self._state
            if "" not in state.tags:
                yield from scanner.span(state.before_tag, lambda _: self._give(self.kind))
            if not (yield from scanner.peek()):
                return
            tag = yield from self._tag(state)
            if tag not in state.tags:
                scanner.at += 1
                self._give(self.kind)
                continue
            self._give("markup")
            self._state = self._states[state.tags[tag]]
            self.kind = self._state.kind
            if self.kind == "call":
                self._pieces.append(Piece("call", ""))

    def _tag(self, state: State) -> Scan[str]:
        """Move past the tag that comes next, if one does. The reply's end may have cut it short."""
        scanner = self._scanner
        for tag in state.longest_first:
            if (yield from scanner.takes(tag)):
                return tag
        for tag in state.longest_first:
            rest = scanner.text[scanner.at : scanner.at + len(tag)]
            if tag.startswith(rest) and (len(rest) > 1 or state.kind == "markup"):
                scanner.at += len(rest)
                return tag
        return ""


@dataclass(frozen=True)
class Blocks:
    states: Mapping[str, State]  # with one for each `Start` that a prompt can give
    turn: str  # what every block starts with
    thinking: str  # what follows that in a block of thinking
    answer: str  # and in an answer
    closing: str  # of the thinking
    answer_end: str = ""  # what stands between an answer and the end token

    @property
    def answer_opening(self) -> str:
        return self.turn + self.answer

    def splitter(self, start: Start) -> Splitter:
        return BlockSplitter(self.states, start, (self.thinking.strip(), self.closing.strip()))

    def parser(self, readers: Sequence[type[CallReader]], tools: dict[str, Schema], start: Start) -> Parser:
        return BlockParser(self.splitter(start), readers[0], tools)

    def start_after(self, prompt: str) -> Start:
        ending = prompt.rstrip()
        if ending.endswith(self.thinking.strip()):
            return "thinking"
        if ending.endswith(self.answer or self.closing.strip()):
            return "answer"
        return "header" if self.turn and ending.endswith(self.turn) else "open"

    def begun(self, thought: str, answer: str) -> str:
        blocks = [self.turn + self.thinking + thought] if thought else []
        if answer:
            blocks.append(self.answer_opening + answer)
        return self.closing.join(blocks)

    def continued(self, prompt: str, begun: str) -> tuple[str, Start]:
        opening = self.turn + self.thinking
        has_thought = begun.startswith(opening)
        if has_thought or self.turn:  # the reply brings its own tags
            empty_thought = opening + self.closing.strip()
            for opened in (empty_thought, opening, self.answer_opening, self.turn):
                prompt = prompt.removesuffix(opened)
        elif self.start_after(prompt) == "thinking":
            prompt += self.closing.strip()
        return prompt, "thinking" if has_thought and self.closing not in begun else "answer"

    def reply_rule(self, rules: Rules, start: Start, answer: str | None, calls: str | None) -> str:
        """The reply may have one block of thinking."""
        turn, closing = rules.text(self.turn), self.closing.strip()
        answers = [f"{answer} {rules.text(self.answer_end)}"] if answer else []
        called = [calls] if calls else []
        if start == "answer":
            new_block = f"{rules.text(closing)} {turn}" if turn else ""
            return choice([*answers, *(f"{new_block} {rule}" for rule in called)])
        last_block = choice([*(f"{rules.text(self.answer)} {rule}" for rule in answers), *called])
        thought = f"{rules.until(ANY_TEXT, closing)} {turn}"
        if start == "thinking":
            return f"{thought} {last_block}"
        return f"{turn if start == 'open' else ''} ({rules.text(self.thinking.strip())} {thought})? {last_block}"

    def unmasked_thinking(self, start: Start) -> UnmaskedThinking | None:
        return None
