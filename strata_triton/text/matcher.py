"""The grammar matcher, which holds a reply to a grammar while it is sampled, through llguidance."""

from __future__ import annotations

import copy
import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..support.errors import ArgumentError
from .framing import UnmaskedThinking
from .tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_TAG = re.compile(rb"(<[^<>]*>)")

Mask = NDArray[np.uint32]  # a bit for each token, the lowest first


def _has(mask: Mask, token: int) -> bool:
    return bool(mask.item(token // 32) >> token % 32 & 1)


def _put(mask: Mask, token: int, is_allowed: bool) -> None:
    mask[token // 32] = mask.item(token // 32) & ~(1 << token % 32) | is_allowed << token % 32


class _Vocabulary:
    """llguidance's vocabulary. Its end token is one past the real ones, since a model may have several, or none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, control: Collection[int]) -> None:
        texts, self._tokenizer = [*map(tokenizer.bytes_of, range(len(tokenizer))), b""], tokenizer
        self._unprintable = unprintable = {*control} | tokenizer.end_tokens
        self.special_token_ids = [token for token, text in enumerate(texts) if token in unprintable or not text]
        self.tokens, self.eos_token_id = [text or b"<unused>" for text in texts], len(tokenizer)

    def __call__(self, text: bytes) -> list[int]:
        """Return tokens that spell this text. A grammar's fixed parts are drawn in these."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode_marked(tokenizer.as_text(text.decode(), keep_tags=True))
        if not self._unprintable.isdisjoint(tokens):
            tokens = tokenizer.encode_plain(text.decode())
        if b"".join(map(tokenizer.bytes_of, tokens)) != text:  # Gemma encodes its sign for a space as a space
            tokens = [self._byte_tokens[byte] for byte in text]
        return tokens

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}


class GrammarCompiler:
    """Makes grammar matchers for one model. The first one indexes the vocabulary, which takes about a second."""

    def __init__(self, tokenizer: Tokenizer, control_tags: Collection[str]) -> None:
        """Tags such as <think> are text, which an argument may hold. Control tokens and `control_tags` are not."""
        self._tokenizer = tokenizer
        self.control = {
            text: token
            for text, token in tokenizer.special.items()
            if token not in tokenizer.tags or text in control_tags
        }

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self.control.values())))

    def __call__(self, lark: str, is_strict: bool, thinking: UnmaskedThinking | None = None) -> GrammarMatcher:
        """Unless it `is_strict`, a matcher that fails in the middle of a reply lets that go on freely."""
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults of a schema show only now
        if matcher.is_error():
            raise _refusal(matcher)
        return GrammarMatcher(matcher, self._vocabulary, self._tokenizer, self.control, is_strict, thinking)


def _refusal(matcher: Any) -> ArgumentError:
    reason = " ".join(matcher.get_error().split())[:300]
    return ArgumentError(f"the schema cannot be enforced ({reason}); simplify it")


class GrammarMatcher:
    """Says which tokens may come next in one reply. The grammar starts where any unmasked thinking ends."""

    def __init__(
        self,
        matcher: Any,
        vocabulary: Any,
        tokenizer: Tokenizer,
        control: Mapping[str, int],
        is_strict: bool,
        thinking: UnmaskedThinking | None,
    ) -> None:
        self._matcher, self._vocabulary, self._tokenizer, self._control = matcher, vocabulary, tokenizer, control
        self._thought = b"" if thinking and thinking.is_open else None  # its last bytes
        self._opener = tokenizer.special.get(thinking.opening) if thinking and not thinking.is_open else None
        self._closing = thinking.closing.encode() if thinking else b""
        self._ends = list(tokenizer.end_tokens)
        self._is_strict, self._has_failed = is_strict, False

    def after(self, text: bytes) -> GrammarMatcher | None:
        """Return a copy that has read this text, or None if the grammar does not allow that."""
        other, tokens = copy.copy(self), list[int]()
        for piece in filter(None, _TAG.split(text)):
            token = self._control.get(piece.decode(errors="replace"))
            tokens += self._vocabulary.tokenize_bytes(piece) if token is None else [token]
        other._matcher = self._matcher.deep_copy()
        return other if other._matcher.try_consume_tokens(tokens) == len(tokens) else None

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped()) and not self._has_failed

    def fill_masks(self, masks: NDArray[np.int32], drafts: Sequence[int]) -> int:
        """Write the bitmask for the next token, and for the one after each draft. Return how many were written.

        A draft that cannot be drawn, or that would end the reply, ends the look-ahead. The matcher stays as it was.
        """
        if self._has_failed:
            return 0
        written = self._look_ahead(masks.view(np.uint32), drafts)
        self._check()
        return 0 if self._has_failed else written

    def _look_ahead(self, rows: Mask, drafts: Sequence[int]) -> int:
        thought, opener, consumed = self._thought, self._opener, 0
        try:
            self._fill(rows[0])
            for row, draft in enumerate(drafts):
                if draft in self._ends or not _has(rows[row], draft):
                    return row + 1
                is_thinking, tokens = self._thought is not None, self._for_grammar(draft)
                if is_thinking and tokens and self._matcher.validate_tokens(tokens) < len(tokens):
                    return row + 1
                if tokens:
                    self._matcher.consume_tokens(tokens)
                    consumed += len(tokens)
                if self.is_complete:
                    return row + 1
                self._fill(rows[row + 1])
            return 1 + len(drafts)
        finally:
            self._thought, self._opener = thought, opener
            if consumed:
                self._matcher.rollback(consumed)

    def _fill(self, mask: Mask) -> None:
        size = len(self._tokenizer)
        words = size // 32 + 1  # the grammar's own end token comes after the real ones
        if self._thought is None:
            mask[:words] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, words)
        else:
            mask[:words] = 0xFFFFFFFF
        may_end = self._thought is None and _has(mask, size)
        mask[words - 1] &= (1 << size % 32) - 1
        mask[words:] = 0
        for token in self._ends:
            _put(mask, token, may_end)
        if self._opener is not None:
            _put(mask, self._opener, True)

    def accept(self, token: int) -> None:
        if tokens := self._for_grammar(token):
            self._matcher.consume_tokens(tokens)
            self._check()

    def _for_grammar(self, token: int) -> list[int]:
        """Follow the thinking over a token, and return the tokens that the grammar must consume for it."""
        opener, self._opener = self._opener, None
        if token == opener:
            self._thought = b""
            return []
        if self._thought is None:
            if opener is not None and self._tokenizer.bytes_of(token).isspace():  # GLM starts a line for its thinking
                self._opener = opener
            return [token]
        thought, ended, rest = (self._thought + self._tokenizer.bytes_of(token)).partition(self._closing)
        self._thought = None if ended else thought[-len(self._closing) :]
        # The tag may have been spelled out, with a last token that runs on.
        return self._tokenizer.encode_plain(rest.decode(errors="replace")) if rest.strip() else []

    def _check(self) -> None:
        if self._matcher.is_error() and not self._has_failed:
            if self._is_strict:
                raise _refusal(self._matcher)
            self._has_failed = True
            _log.warning("the rest of a call is not held to its schema: %s", _refusal(self._matcher))
