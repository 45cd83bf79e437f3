"""What a layer tells the host in a decode step with a CPU share, as rows of int32.

The first two rows are its copy lists: the experts to fetch now, and those to follow. Then each token has a row, with
its ids, routing weights and activations; the id of an expert that the card computes is the number of experts.
A row starts with a checksum: each word times an odd number of its own, plus the layer's. The host spoils it, so no
row is accepted twice.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .matrices import STEP_ROWS, padded_columns

COPY_LIST_ROWS = 2
HEAD_WORDS = 4  # the checksum, and a gap that keeps the rest aligned


class MailboxShape(NamedTuple):
    used: int  # top-k
    width: int
    copy_list: int  # int64 in each of a copy list's three parts

    @property
    def route_words(self) -> int:
        """The words that a token's ids take, and its routing weights as well."""
        return self.used + -self.used % 4

    @property
    def token_words(self) -> int:
        return 2 * self.route_words + self.width

    @property
    def rows(self) -> tuple[int, int]:
        """The mailbox's rows and words per row, with room for zeros after the activations, up to a whole group."""
        words = HEAD_WORDS + max(2 * self.route_words + padded_columns(self.width), 6 * self.copy_list)
        return COPY_LIST_ROWS + STEP_ROWS, words + -words % 32


def checksum(words: NDArray[np.int32], layer: int) -> int:
    factors = 2 * np.arange(len(words), dtype=np.int32) + 1
    return int(np.append(words * factors, np.int32(layer + 1)).sum(dtype=np.int32))
