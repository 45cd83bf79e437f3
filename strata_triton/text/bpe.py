"""The two kinds of BPE: how each spells its tokens, and how the `tokenizers` library is set up for it."""

from __future__ import annotations

from typing import Any, Protocol

import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from ..modelfile.metadata import Metadata
from ..modelfile.splits import SPLITS, WHOLE_WORDS

# In a byte-level vocabulary, a printable byte stands for itself, and the others for U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): bytes([byte]) for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_SPACE = "\u2581"
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class Bpe(Protocol):
    needs_bos: bool  # whatever the file says
    takes_whole_words: bool

    def encoder(self, model: Any) -> Any: ...

    def bytes_of(self, token: str, kind: int) -> bytes: ...


def _split(pattern: str) -> Any:
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


class _ByteLevel:
    """It merges the bytes of each word."""

    needs_bos = False

    def __init__(self, split: str) -> None:
        self._patterns, self.takes_whole_words = SPLITS[split], split in WHOLE_WORDS

    def encoder(self, model: Any) -> Any:
        encoder = tokenizers.Tokenizer(model)
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        encoder.pre_tokenizer = pre_tokenizers.Sequence([*map(_split, self._patterns), to_bytes])
        return encoder

    def bytes_of(self, token: str, kind: int) -> bytes:
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in token)


class _Gemma:
    """It merges the characters of each line, and spells those that it lacks in bytes."""

    needs_bos, takes_whole_words = True, False

    def encoder(self, model: Any) -> Any:
        model.byte_fallback = True
        encoder = tokenizers.Tokenizer(model)
        encoder.normalizer = tokenizers.normalizers.Replace(" ", _SPACE)
        encoder.pre_tokenizer = _split(r"\n+")
        return encoder

    def bytes_of(self, token: str, kind: int) -> bytes:
        if kind == TokenType.BYTE and token in _BYTE_TOKENS:
            return _BYTE_TOKENS[token]
        return token.replace(_SPACE, " ").encode()


def bpe_of(metadata: Metadata) -> Bpe:
    model, split = metadata.text("tokenizer.ggml.model"), metadata.text("tokenizer.ggml.pre", "unnamed")
    if model == "gemma4":
        return _Gemma()
    if model == "gpt2" and split in SPLITS:
        return _ByteLevel(split)
    raise metadata.error(
        f"the tokenizer {model!r} with pre-tokenizer {split!r} is not supported; "
        f"use a model with 'gemma4', or with 'gpt2' and one of {', '.join(SPLITS)}"
    )


def encoders(bpe: Bpe, ids: dict[str, int], merges: list[str], special: list[str]) -> tuple[Any, Any]:
    """Return an encoder that knows no special tokens, and one that does. They share their tables if they can."""
    plain_model = model = _model(bpe, ids, merges)
    if bpe.takes_whole_words:  # a special token may be one word, as GLM's /nothink is
        hidden = set(special)
        plain_model = _model(bpe, {text: token for text, token in ids.items() if text not in hidden}, merges)
    encoder = bpe.encoder(model)
    encoder.add_special_tokens([tokenizers.AddedToken(text, normalized=False) for text in special])
    return bpe.encoder(plain_model), encoder


def _model(bpe: Bpe, ids: dict[str, int], merges: list[str]) -> Any:
    pairs = (merge.partition(" ")[::2] for merge in merges)
    # A merge that leads to no token can never show in a result, but the library refuses it.
    usable = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    return tokenizers.models.BPE(ids, usable, ignore_merges=bpe.takes_whole_words)
