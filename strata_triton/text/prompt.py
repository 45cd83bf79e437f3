"""Any form of prompt as token ids."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..support.errors import ArgumentError, PromptTooLongError
from .chat import ChatTemplate
from .replies import END_THINK, THINK
from .tokenizer import Tokenizer, check_ids, check_text
from .tools import Tool

_REMEMBERED_PROMPTS = 3
_LONGEST_OPENING = 64  # tokens by which a template opens a reply
_MARGINS = {True: 32, False: 8}  # where no end token shows that: for messages, and for other prompts
_ALWAYS_COUNTED = 1 << 20  # characters, which take about a second


class EncodedPrompt(NamedTuple):
    ids: list[int]
    turn: int  # where the next turn's prompt may stop following this one
    system: int  # where its first message ends, which other conversations may begin with too
    is_chat: bool = False
    thinking: bool = False  # it has opened the reply's thinking
    may_think: bool = False  # it leaves that to the model


class PromptEncoder:
    """Remembers the latest prompts' messages: encoding a long conversation can take longer than reading its news."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int = 2**31) -> None:
        self._tokenizer, self._template, self._vocabulary, self._context = tokenizer, template, vocabulary, context
        self._separators = re.compile("|".join(f"(?={re.escape(end)})" for end in tokenizer.separators) or "(?!)")
        self._latest: tuple[dict[str, list[int]], ...] = ()

    def __call__(
        self,
        prompt: Any,
        arguments: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        parse_special: bool = True,
        reply_start: str = "",
    ) -> EncodedPrompt:
        kinds = set(map(type, prompt)) if isinstance(prompt, list | tuple) else ()
        if any(issubclass(kind, Mapping) for kind in kinds):
            text = self._template.render(prompt, arguments, tools, parse_special)
            if reply_start:
                text += f"\n{END_THINK}\n\n" * text.rstrip().endswith(THINK) + self._tokenizer.as_text(
                    reply_start, True
                )
            ids, ending = self._encode(text, is_marked=not parse_special), text.rstrip()
            may_think = self._template.may_think and not ending.endswith((THINK, END_THINK))
            return EncodedPrompt(ids, self._turn(ids, True), self._system(ids), True, ending.endswith(THINK), may_think)
        if arguments or tools:
            name = "chat_template_kwargs" if arguments else "tools"
            raise ArgumentError(f"text and token ids use no chat template; pass messages, or no {name}")
        if isinstance(prompt, str):
            ids = self._encode(prompt if parse_special else self._tokenizer.as_text(prompt), not parse_special)
        elif isinstance(prompt, Sequence) or hasattr(prompt, "tolist"):
            ids = check_ids(prompt, self._vocabulary)
        else:
            kind = type(prompt).__name__
            raise ArgumentError(f"a prompt must be text, token ids or a list of chat messages, not {kind}")
        return EncodedPrompt(ids, self._turn(ids, False), self._system(ids))

    def _encode(self, text: str, is_marked: bool) -> list[int]:
        if not is_marked:
            check_text(text)
        if len(text) > _ALWAYS_COUNTED and (least := len(text) // self._tokenizer.longest) > self._context:
            raise PromptTooLongError(least, self._context, is_estimate=True)
        pieces, latest = self._separators.split(text), self._latest
        known = ChainMap(*latest)
        encoded = {piece: known.get(piece) or self._tokenizer.encode_marked(piece) for piece in pieces}
        self._latest = (encoded, *latest)[:_REMEMBERED_PROMPTS]
        return self._tokenizer.with_bos(list(itertools.chain.from_iterable(map(encoded.__getitem__, pieces))))

    def _system(self, ids: list[int]) -> int:
        ends = self._tokenizer.end_tokens
        return next((position for position, token in enumerate(ids, 1) if token in ends and position > 1), 0)

    def _turn(self, ids: list[int], is_chat: bool) -> int:
        """A template opens a reply with tokens that it drops later, such as the start of the thinking.

        They come after the last message's end token.
        """
        for position in range(len(ids), max(len(ids) - _LONGEST_OPENING, 0), -1):
            if ids[position - 1] in self._tokenizer.end_tokens:
                return position
        return len(ids) - _MARGINS[is_chat]
