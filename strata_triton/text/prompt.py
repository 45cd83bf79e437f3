"""Any form of prompt as token ids."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import ArgumentError
from .chat import ChatTemplate, Message
from .tokenizer import Tokenizer, check_ids, check_text

Prompt = str | Sequence[int] | Sequence[Message]

_REMEMBERED_PROMPTS = 3
_LONGEST_OPENING = 64  # tokens by which a template opens a reply
_MARGINS = {True: 32, False: 8}  # where no end token shows that: for messages, and for other prompts


class EncodedPrompt(NamedTuple):
    ids: list[int]
    turn: int  # where the next turn's prompt may stop following this one


class PromptEncoder:
    """Remembers the latest prompts' messages: encoding a long conversation can take longer than reading its news."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int) -> None:
        self._tokenizer, self._template, self._vocabulary = tokenizer, template, vocabulary
        self._separators = re.compile("|".join(f"(?={re.escape(end)})" for end in tokenizer.separators) or "(?!)")
        self._latest: tuple[dict[str, list[int]], ...] = ()

    def __call__(self, prompt: Any, arguments: Mapping[str, Any]) -> EncodedPrompt:
        kinds = set(map(type, prompt)) if isinstance(prompt, list | tuple) else ()
        if is_chat := any(issubclass(kind, Mapping) for kind in kinds):
            prompt = self._template.render(prompt, arguments)
        elif arguments:
            raise ArgumentError("text and token ids use no chat template; pass messages, or no chat_template_kwargs")
        if isinstance(prompt, str):
            ids = self._tokenizer.with_bos(self._encode(prompt))
        elif isinstance(prompt, Sequence) or hasattr(prompt, "tolist"):
            ids = check_ids(prompt, self._vocabulary)
        else:
            kind = type(prompt).__name__
            raise ArgumentError(f"a prompt must be text, token ids or a list of chat messages, not {kind}")
        return EncodedPrompt(ids, self._turn(ids, is_chat))

    def _encode(self, text: str) -> list[int]:
        check_text(text)
        pieces, latest = self._separators.split(text), self._latest
        known = ChainMap(*latest)
        encoded = {piece: known.get(piece) or self._tokenizer.encode(piece) for piece in pieces}
        self._latest = (encoded, *latest)[:_REMEMBERED_PROMPTS]
        return list(itertools.chain.from_iterable(map(encoded.__getitem__, pieces)))

    def _turn(self, ids: list[int], is_chat: bool) -> int:
        """A template opens a reply with tokens that it drops later, such as the start of the thinking.

        They come after the last message's end token.
        """
        for position in range(len(ids), max(len(ids) - _LONGEST_OPENING, 0), -1):
            if ids[position - 1] in self._tokenizer.end_tokens:
                return position
        return len(ids) - _MARGINS[is_chat]
