"""Any form of prompt as token ids."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..support.errors import ArgumentError, PromptTooLongError
from .chat import ChatTemplate
from .framing import Start
from .tokenizer import Tokenizer, check_ids, check_text
from .tools import Tool

_REMEMBERED_PROMPTS = 3
_LONGEST_OPENING = 64  # tokens by which a template opens a reply
_MARGINS = {True: 32, False: 8}  # where no end token shows that: for messages, and for other prompts
_SLICE = 1 << 17  # characters, which take about a tenth of a second
_MOST_COUNTED = 1 << 21  # tokens of a prompt that is only counted


class EncodedPrompt(NamedTuple):
    ids: list[int]
    turn: int  # where the next turn's prompt may stop following this one
    system: int  # where its first message ends, which other conversations may begin with too
    start: Start  # where it leaves the reply
    is_chat: bool = False


class PromptEncoder:
    """Remembers the latest prompts' messages: encoding a long conversation can take longer than reading its news."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int = 2**31) -> None:
        self._tokenizer, self._template, self._vocabulary, self._context = tokenizer, template, vocabulary, context
        self._separators = re.compile("|".join(f"(?={re.escape(end)})" for end in tokenizer.separators) or "(?!)")
        self._framing, self._user_opening = template.format.framing, tokenizer.encode(template.format.user_opening)
        self._latest: tuple[dict[str, list[int]], ...] = ()

    def __call__(
        self,
        prompt: Any,
        arguments: Mapping[str, Any],
        tools: Sequence[Tool] = (),
        parse_special: bool = True,
        reply_start: str = "",
        to_count: bool = False,
    ) -> EncodedPrompt:
        """A prompt that is only `to_count` may be far longer than the context. `reply_start` is the template's."""
        most = max(self._context, _MOST_COUNTED) if to_count else self._context
        kinds = set(map(type, prompt)) if isinstance(prompt, list | tuple) else ()
        if any(issubclass(kind, Mapping) for kind in kinds):
            text = self._template.render(prompt, arguments, tools, parse_special)
            start = self._framing.start_after(text)
            if reply_start:
                text, start = self._framing.continued(text, reply_start)
                text += reply_start
            ids = self._encode(text, not parse_special or bool(reply_start), most)
            return EncodedPrompt(ids, self._turn(ids, True), self._system(ids), start, is_chat=True)
        if arguments or tools:
            name = "chat_template_kwargs" if arguments else "tools"
            raise ArgumentError(f"text and token ids use no chat template; pass messages, or no {name}")
        if isinstance(prompt, str):
            ids = self._encode(prompt if parse_special else self._tokenizer.as_text(prompt), not parse_special, most)
        elif isinstance(prompt, Sequence) or hasattr(prompt, "tolist"):
            ids = check_ids(prompt, self._vocabulary)
        else:
            kind = type(prompt).__name__
            raise ArgumentError(f"a prompt must be text, token ids or a list of chat messages, not {kind}")
        start = self._framing.start_after(self._tokenizer.decode(ids[-_LONGEST_OPENING:]))
        return EncodedPrompt(ids, self._turn(ids, False), self._system(ids), start)

    def _encode(self, text: str, is_marked: bool, most: int) -> list[int]:
        if not is_marked:
            check_text(text)
        pieces, latest = self._separators.split(text), self._latest
        known = ChainMap(*latest)
        self._refuse_if_far_too_long(pieces, known, most)
        encoded = {piece: known.get(piece) or self._tokenizer.encode_marked(piece) for piece in pieces}
        self._latest = (encoded, *latest)[:_REMEMBERED_PROMPTS]
        return self._tokenizer.with_bos(list(itertools.chain.from_iterable(map(encoded.__getitem__, pieces))))

    def _refuse_if_far_too_long(self, pieces: list[str], known: Mapping[str, list[int]], most: int) -> None:
        """Count a long prompt slice by slice, and stop as soon as it has a quarter more tokens than the `most`."""
        if sum(len(piece) for piece in pieces if piece not in known) <= max(4 * most, _SLICE):
            return
        count = 0
        for piece in pieces:
            for start in range(0, len(piece), _SLICE):
                tokens = len(self._tokenizer.encode_marked(piece[start : start + _SLICE]))
                count += max(tokens - _LONGEST_OPENING * (len(piece) > _SLICE), 1)  # a cut may add a few
                if count > 1.25 * most:
                    raise PromptTooLongError(count, self._context, is_estimate=True)

    def _system(self, ids: list[int]) -> int:
        if opening := self._user_opening:
            places = (at for at, token in enumerate(ids) if token == opening[0])
            return next((at for at in places if ids[at : at + len(opening)] == opening), 0)
        ends = self._tokenizer.message_ends
        return next((position for position, token in enumerate(ids, 1) if token in ends and position > 1), 0)

    def _turn(self, ids: list[int], is_chat: bool) -> int:
        """A template opens a reply with tokens that it drops later, such as the start of the thinking.

        They come after the last message's end token.
        """
        ends = self._tokenizer.message_ends
        for position in range(len(ids), max(len(ids) - _LONGEST_OPENING, 0), -1):
            if ids[position - 1] in ends:
                return position
        return len(ids) - _MARGINS[is_chat]
