"""The byte-level BPE tokenizer that a GGUF describes."""

from __future__ import annotations

import functools
import operator
import re
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from ..modelfile.metadata import Metadata
from ..modelfile.splits import SPLITS
from ..support.errors import ArgumentError

_SPECIAL = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_MARK = "\udc00"  # breaks up a special token. It is half a character, so no valid text holds it.
_LONG_TEXT = 1 << 14
_LONGEST_TAG = 64
_END_KEYS = ("eos", "eot", "eom")
# Files name only one or two of their end tokens. These end a turn in any model that has them.
_END_TEXTS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")

# In the vocabulary, a printable byte stands for itself, and the others for U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): bytes([byte]) for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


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
        model, split = metadata.text("tokenizer.ggml.model"), metadata.text("tokenizer.ggml.pre", "unnamed")
        if model != "gpt2" or split not in SPLITS:
            raise metadata.error(
                f"the tokenizer {model!r} with pre-tokenizer {split!r} is not supported; "
                f"use a model with 'gpt2' and one of {', '.join(SPLITS)}"
            )
        self._tokens = metadata.texts("tokenizer.ggml.tokens")
        self._types = metadata.integers("tokenizer.ggml.token_type", len(self._tokens), TokenType.NORMAL)
        ids = {text: index for index, text in enumerate(self._tokens)}
        special = [text for text, kind in zip(self._tokens, self._types, strict=True) if kind in _SPECIAL and text]
        self.special = {text: ids[text] for text in special}
        self.tags = frozenset(token for token in self.special.values() if self._types[token] == TokenType.USER_DEFINED)
        self._plain, self._encoder = _encoders(metadata, ids, special, SPLITS[split])

        def named(role: str) -> int | None:
            key = f"tokenizer.ggml.{role}_token_id"
            return metadata.integer(key, least=0, most=len(self) - 1) if key in metadata.values else None

        self.bos, self.eos = named("bos"), named("eos")
        self._adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", False)
        ends = [*map(named, _END_KEYS), *map(ids.get, _END_TEXTS)]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        # Text can be encoded in pieces between these, since no other token could take a part of one.
        self.separators = [
            end
            for end in (self._tokens[token] for token in sorted(self.end_tokens))
            if end in special and not any(_overlaps(other, end) for other in special)
        ]

    def __len__(self) -> int:
        return len(self._tokens)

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
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in self._tokens[token])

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


def _encoders(metadata: Metadata, ids: dict[str, int], special: list[str], patterns: list[str]) -> tuple[Any, Any]:
    """Return an encoder that knows no special tokens, and one that does. They share their tables."""
    pairs = (merge.partition(" ")[::2] for merge in metadata.texts("tokenizer.ggml.merges", []))
    # A merge that leads to no token can never show in a result, but the library refuses it.
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    model = tokenizers.models.BPE(ids, merges)
    plain, encoder = tokenizers.Tokenizer(model), tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    plain.pre_tokenizer = encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    encoder.add_special_tokens([tokenizers.AddedToken(text, normalized=False) for text in special])
    return plain, encoder
