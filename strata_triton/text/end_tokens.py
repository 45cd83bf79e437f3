"""The tokens that end a model's turn. Files name only some of them, and sometimes a wrong one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

_COMMON = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")


class _Family(NamedTuple):
    ends: tuple[str, ...]  # a vocabulary that has the first is of this family
    not_ends: tuple[str, ...] = ()  # the reply goes on after them, whatever the file says


_FAMILIES = (
    _Family(("<|call|>", "<|return|>"), not_ends=("<|end|>",)),  # gpt-oss
    _Family(("<|content_model_end_sampling|>",), not_ends=("<|end_message|>", "<|endoftext|>")),  # Inkling
    _Family(("<|observation|>", "<|user|>")),  # GLM
    _Family(("<turn|>", "<|tool_response>", "<eos>")),  # Gemma 4
    _Family(("<\uff5cend\u2581of\u2581sentence\uff5c>",)),  # DeepSeek
    _Family(("[e~[",)),  # MiniMax
)


class Ends(NamedTuple):
    of_turns: frozenset[int]
    of_blocks: frozenset[int]  # they close a part of a turn


def ends_of(ids: Mapping[str, int], named: Iterable[int | None]) -> Ends:
    """Return the end tokens of a vocabulary, whose file has `named` some."""
    families = [family for family in _FAMILIES if family.ends[0] in ids]
    texts = [*_COMMON, *(text for family in families for text in family.ends)]
    of_turns = {token for token in [*named, *map(ids.get, texts)] if token is not None}
    of_blocks = frozenset(ids[text] for family in families for text in family.not_ends if text in ids)
    return Ends(frozenset(of_turns - of_blocks), of_blocks)
