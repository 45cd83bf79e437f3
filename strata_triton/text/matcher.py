"""The grammar matcher, which holds a reply to a grammar while it is sampled, through llguidance."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..support.errors import ArgumentError
from .replies import END_THINK, THINK
from .tokenizer import Tokenizer

Ids = NDArray[np.intp]


class _Vocabulary:
    """llguidance's vocabulary. Its end token is one past the real ones, since a model may have several, or none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts, self._encode = [*map(tokenizer.bytes_of, range(len(tokenizer))), b""], tokenizer.encode_plain
        unprintable = {*tokenizer.special.values(), *tokenizer.end_tokens}
        self.special_token_ids = [token for token, text in enumerate(texts) if token in unprintable or not text]
        self.tokens, self.eos_token_id = [text or b"<unused>" for text in texts], len(tokenizer)

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode())


class GrammarCompiler:
    """Makes grammar matchers for one model. The first one indexes the vocabulary, which takes about a second."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer)))

    def __call__(self, lark: str, thinking: bool, may_think: bool) -> GrammarMatcher:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        return GrammarMatcher(matcher, self._tokenizer, thinking, may_think)


class GrammarMatcher:
    """Says which tokens may come next in one reply. The grammar starts where the thinking ends."""

    def __init__(self, matcher: Any, tokenizer: Tokenizer, thinking: bool, may_think: bool) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._thought = b"" if thinking else None  # its last bytes
        self._opener = tokenizer.special.get(THINK) if may_think else None
        self._ends = list(tokenizer.end_tokens)
        self._all_but_ends = np.delete(np.arange(len(tokenizer)), self._ends)
        self._matcher.compute_bitmask()  # some faults of a schema show only now
        self._check()

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allowed(self) -> Ids:
        if self._thought is not None:
            return self._all_but_ends
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        mask[self._ends] = mask[len(self._tokenizer)]
        if self._opener is not None:
            mask[self._opener] = True
        if not len(ids := np.flatnonzero(mask[: len(self._tokenizer)])):
            raise ArgumentError("the model has no token that goes on within the schema; loosen the schema")
        return ids

    def accept(self, token: int) -> None:
        opener, self._opener = self._opener, None
        if token == opener:
            self._thought = b""
        elif self._thought is None:
            self._matcher.consume_token(token)
        else:
            thought, ended, rest = (self._thought + self._tokenizer.bytes_of(token)).partition(END_THINK.encode())
            self._thought = None if ended else thought[-len(END_THINK) :]
            if rest.strip():  # the tag was spelled out, and its last token ran on
                self._matcher.consume_tokens(self._tokenizer.encode_plain(rest.decode(errors="replace")))
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0][:300]
            raise ArgumentError(f"the schema cannot be enforced ({reason}); simplify it")
