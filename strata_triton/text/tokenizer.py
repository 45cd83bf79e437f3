"""The BPE tokenizer that a GGUF describes."""

from __future__ import annotations

import functools
import operator
import re
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from gguf import TokenType

from ..modelfile.metadata import Metadata
from ..support.errors import ArgumentError
from .bpe import bpe_of, encoders
from .end_tokens import ends_of

_SPECIAL = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_MARK = "\udc00"  # breaks up a special token. It is half a character, so no valid text holds it.
_LONG_TEXT = 1 << 14
_LONGEST_TAG = 64
_END_KEYS = ("eos", "eot", "eom")


def check_ids(ids: Any, vocabulary: int) -> list[int]:
    """A list, array or tensor of token ids as a list."""
    items = ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        if isinstance(items, str | bytes | dict | set):
            raise TypeError
        checked = list(map(operator.index, items))
    except TypeError:
        raise ArgumentError(f"token ids must be a flat sequence of integers, not {reprlib.repr(ids)}") from None
    for token in (min(checked, default=0), max(checked, default=0)):
        if not 0 <= token < vocabulary:
            raise ArgumentError(f"token id {token} is not in the vocabulary; ids run from 0 to {vocabulary - 1}")
    return checked


def check_text(text: Any) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"the text to encode must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text is not valid Unicode at character {error.start}; pass UTF-8") from None


class Tokenizer:
    """Only `encode` and `decode` are public."""

    def __init__(self, metadata: Metadata) -> None:
        self._bpe = bpe_of(metadata)
        self._tokens = metadata.texts("tokenizer.ggml.tokens")
        self._types = metadata.integers("tokenizer.ggml.token_type", len(self._tokens), TokenType.NORMAL)
        ids = {text: index for index, text in enumerate(self._tokens)}
        special = [text for text, kind in zip(self._tokens, self._types, strict=True) if kind in _SPECIAL and text]
        self.special = {text: ids[text] for text in special}
        self.tags = frozenset(token for token in self.special.values() if self._types[token] == TokenType.USER_DEFINED)
        merges = metadata.texts("tokenizer.ggml.merges", [])
        self._plain, self._encoder = encoders(self._bpe, ids, merges, special)

        def named(role: str) -> int | None:
            key = f"tokenizer.ggml.{role}_token_id"
            return metadata.integer(key, least=0, most=len(self) - 1) if key in metadata.values else None

        self.bos, self.eos = named("bos"), named("eos")
        self._adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", False) or self._bpe.needs_bos
        self.end_tokens, self._block_ends = ends_of(ids, map(named, _END_KEYS))
        # Text can be encoded in pieces between these, since no other token could take a part of one.
        self.separators = [
            end
            for end in (self._tokens[token] for token in sorted(self.message_ends))
            if end in special and not any(_overlaps(other, end) for other in special)
        ]

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def message_ends(self) -> frozenset[int]:
        """The tokens after which a prompt has a new message."""
        return self._block_ends | self.end_tokens

    def encode(self, text: str) -> list[int]:
        """Special tokens are matched whole. No BOS is added."""
        check_text(text)
        return _encode(self._encoder, text)

    def encode_plain(self, text: str) -> list[int]:
        return _encode(self._plain, text)

    def as_text(self, text: str, keep_tags: bool = False) -> str:
        """Mark the special tokens as text, for `encode_marked`. `keep_tags` spares those that are not for control."""
        check_text(text)
        may_be_completed = text.endswith(self._beginnings)  # by what a template puts after it
        return self._starts[keep_tags].sub(rf"\1{_MARK}", text) + _MARK * may_be_completed

    def encode_marked(self, text: str) -> list[int]:
        if _MARK not in text:
            return self.encode(text)
        check_text(text.replace(_MARK, ""))
        ids: list[int] = []
        for index, piece in enumerate(self._unmarked.split(text)):
            ids += [self.special[piece]] if index % 2 else self.encode_plain(piece.replace(_MARK, ""))
        return ids

    @functools.cached_property
    def _starts(self) -> list[re.Pattern[str]]:
        control = [text for text, token in self.special.items() if token not in self.tags]
        return [_first_characters(self.special), _first_characters(control + self.separators)]

    @functools.cached_property
    def _beginnings(self) -> tuple[str, ...]:
        return tuple({text[:size] for text in self.special for size in range(1, min(len(text), _LONGEST_TAG))})

    @functools.cached_property
    def _unmarked(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.special)})(?!{_MARK})")

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self.bytes_of, check_ids(ids, len(self)))).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        if token >= len(self) or self._types[token] == TokenType.UNUSED:  # rows that only pad the embedding
            return b""
        if self._types[token] in _SPECIAL:
            return self._tokens[token].encode()
        return self._bpe.bytes_of(self._tokens[token], self._types[token])

    def with_bos(self, ids: list[int]) -> list[int]:
        """Start with BOS, once, if the model expects it."""
        return [self.bos, *ids] if self._adds_bos and self.bos is not None and ids[:1] != [self.bos] else ids


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _first_characters(texts: Collection[str]) -> re.Pattern[str]:
    """Match the first character of every occurrence, overlapping ones too. Starting with it makes the search fast."""
    return re.compile(f"({_any_of({text[0] for text in texts})})(?<=(?={_any_of(texts)}).)", re.DOTALL)


def _encode(encoder: Any, text: str) -> list[int]:
    if len(text) > _LONG_TEXT:  # only the batch form lets other threads run meanwhile
        return list(encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    return list(encoder.encode(text, add_special_tokens=False).ids)


def _overlaps(other: str, end: str) -> bool:
    """Whether a match of `other` could take the start of a match of `end`."""
    return (other != end and end in other) or other.endswith(tuple(end[:size] for size in range(1, len(end))))
