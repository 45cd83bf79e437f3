"""The tables through which the host, the sampler's kernels and a draft head's chain talk to each other.

A token is drawn by the Gumbel-max trick: it is the one whose logit is greatest once noise has been added. The noise
is a hash of the seed, the position and the token, so neither drafts nor neighbours can change a reply.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .matrices import DECODE_ROWS

# The int32 columns of a row's settings. The first three hold the bits of floats.
TEMPERATURE, TOP_P, LOG_MIN_P, TOP_K, SEED_LOW, SEED_HIGH, POSITION, MASK, REPLACEMENT = range(9)
SETTINGS = 12  # columns, so that rows stay aligned
UNSET = -1  # for MASK, which else numbers the row's bitmask, and for REPLACEMENT, which else is the result
NOT_FINITE, NONE_ALLOWED = -1, -2  # results in place of a token

LEAST_EXPONENT = -200.0  # odds below this are 0 in float32, and no noise makes up for them
LEAST_TEMPERATURE = 1e-30  # that logits are divided by
SERIES_LIMIT = 2.0**-5  # below it, 1 - v loses too many of v's bits
MIXERS, POSITION_STEP = (0x85EBCA6B, 0xC2B2AE35), 0x9E3779B9  # MurmurHash3's finalizer, and the golden ratio

BLOCK = 128  # tokens that the first kernel sums up together
SUMMARIES = 5  # numbers for each block
TOKEN_PAGE = 64  # neighbouring tokens that enter a draft head's vocabulary together
TRAIL = DECODE_ROWS  # tokens that a chain remembers: the one that it starts from, and its drafts


def mask_words(vocabulary: int) -> int:
    """Return the int32 words of a bitmask. The grammar needs one bit past the vocabulary."""
    return vocabulary // 32 + 1


def scratch_bytes(vocabulary: int) -> int:
    """Return what sampling takes for each row beside its logits: the summaries, a list of blocks, and a bitmask."""
    return 4 * ((SUMMARIES + 1) * -(-vocabulary // BLOCK) + mask_words(vocabulary) + SETTINGS)


@dataclass(frozen=True, eq=False)
class Chain:
    """What one run of a draft head leaves for the next on the device. The first four have a row for each sequence."""

    table: torch.Tensor  # the attention metadata, whose positions move on
    settings: torch.Tensor  # for sampling, likewise
    rows: torch.Tensor  # uint8: the embeddings of the tokens to run
    trail: torch.Tensor  # int32 [sequences, TRAIL, 2]: the sampler's results, by their position modulo TRAIL
    slots: torch.Tensor  # int32: where each page of tokens lies in `embeddings`, or UNSET
    embeddings: torch.Tensor  # uint8 [tokens, row bytes]
    last: int  # the context's last position
