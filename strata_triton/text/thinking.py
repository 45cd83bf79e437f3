"""Replies that think once, between <think> tags, and then answer. Their calls stand in the text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .call_reader import CallReader
from .framing import Parser, Piece, Splitter, Start, UnmaskedThinking
from .scanner import BEFORE_TAG, Scan
from .schemas import Schema
from .tag_parser import TagParser
from .value_grammar import Rules, choice

THINK, END_THINK = "<think>", "</think>"

_OPENED = re.compile(rf"({THINK}\s*|({THINK}\s*)?{END_THINK}\s*)\Z")


class ThinkingSplitter(Splitter):
    """The tags are markup, and so are the blanks that follow them."""

    def __init__(self, thinking: bool) -> None:
        """`thinking` says that the prompt has already opened a <think>."""
        super().__init__("thinking" if thinking else "answer", (THINK[:-1], END_THINK[:-1]))

    def push(self, text: str, last: bool = False) -> list[Piece]:
        if self.may_think:
            return super().push(text, last)
        return [Piece("answer", text)] if text else []

    def _read(self) -> Scan[None]:
        scanner = self._scanner
        yield from scanner.blanks()
        while (yield from scanner.takes(THINK)):
            self.kind = "thinking"
            yield from scanner.blanks()
        if self.kind == "thinking":
            self._give("markup")
            yield from self._thought()
        self.may_think, scanner.at = False, len(scanner.text)
        self._give("answer")

    def _thought(self) -> Scan[None]:
        scanner = self._scanner
        while True:
            yield from scanner.span(BEFORE_TAG, lambda _: self._give("thinking"))
            if (yield from scanner.ends_or_sees(END_THINK)):
                break
            scanner.at += 1
            self._give("thinking")
        self.kind = "answer"
        while (yield from scanner.takes(END_THINK)):
            yield from scanner.blanks()
            self._give("markup")


@dataclass(frozen=True)
class ThinkTags:
    """The tags, with the line breaks that a template prints around them."""

    opening: str = THINK
    closing: str = END_THINK
    gap: str = ""  # before the answer
    is_optional: bool = False  # the model may open the thinking itself
    answer_opening: str = ""

    def splitter(self, start: Start) -> Splitter:
        return ThinkingSplitter(start == "thinking")

    def parser(self, readers: Sequence[type[CallReader]], tools: dict[str, Schema], start: Start) -> Parser:
        return TagParser(self.splitter(start), readers, tools)

    def start_after(self, prompt: str) -> Start:
        ending = prompt.rstrip()
        if ending.endswith(THINK):
            return "thinking"
        return "open" if self.is_optional and not ending.endswith(END_THINK) else "answer"

    def begun(self, thought: str, answer: str) -> str:
        if not thought:
            return answer
        return self.opening + thought + (self.closing + self.gap + answer if answer else "")

    def continued(self, prompt: str, begun: str) -> tuple[str, Start]:
        if begun.lstrip().startswith(THINK):
            return _OPENED.sub("", prompt), "answer" if END_THINK in begun else "thinking"
        is_thinking = self.start_after(prompt) == "thinking"
        return prompt + (self.closing + self.gap if is_thinking else ""), "answer"

    def reply_rule(self, rules: Rules, start: Start, answer: str | None, calls: str | None) -> str:
        gap = "" if start == "answer" else r"/\n{1,3}/? "
        return gap + choice([rule for rule in (answer, calls) if rule])

    def unmasked_thinking(self, start: Start) -> UnmaskedThinking | None:
        """A grammar that looks for a tag in free text would have to try each token of the vocabulary at each step."""
        return None if start == "answer" else UnmaskedThinking(start == "thinking", THINK, END_THINK)


def think_tags(template: str, is_padded: bool) -> ThinkTags:
    """Return the tags of a template. If it `is_padded`, it gives each a line of its own."""
    is_optional = "enable_thinking" in template and THINK in template
    if is_padded:
        return ThinkTags(f"{THINK}\n", f"\n{END_THINK}", "\n\n", is_optional)
    return ThinkTags(is_optional=is_optional)
