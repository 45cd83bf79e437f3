"""What the rest of the package needs to know of a model's replies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ..call_grammar import CallRules
from ..call_reader import CallReader
from ..efforts import EFFORTS
from ..framing import Framing, Parser, Start
from ..history import Messages
from ..schemas import Schema
from ..tools import Tool
from ..value_grammar import Rules


class ReplyFormat(ABC):
    marker: ClassVar[str]  # a template that holds it has this format
    reader: ClassVar[type[CallReader]]
    control: ClassVar[tuple[str, ...]] = ()  # tags that no text may hold, whatever their type in the file
    first_tags: ClassVar[tuple[str, ...]] = ()  # a reply that starts with one of these has this format
    efforts: ClassVar[tuple[str, ...]] = EFFORTS  # that the model knows, of which its template may refuse some
    user_opening: ClassVar[str] = ""  # where the first end token does not show where the instructions end
    describes_tools: ClassVar[bool] = False  # `history` does so if the template has no place for them

    def __init__(self, template: str) -> None:
        self._template = template

    @property
    @abstractmethod
    def framing(self) -> Framing: ...

    def parser(self, tools: dict[str, Schema], start: Start) -> Parser:
        return self.framing.parser([self.reader], tools, start)

    @abstractmethod
    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        """Return the rule for one call, or for `many`, with their tags."""

    @abstractmethod
    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        """Return the rule for what follows an opening tag that the model has written of its own accord."""

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """Return the messages as the template needs them."""
        return messages

    def shown(self, tool: Tool) -> Tool:
        """Return a tool as the template needs it."""
        return tool

    def mended(self, prompt: str, opens_reply: bool) -> str:
        """Return what the template should have printed."""
        return prompt
