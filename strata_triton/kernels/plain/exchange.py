"""A stepped window's exchange with the host. Its buffers are given by their addresses."""

from __future__ import annotations

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray

from ..directory import Directory
from ..mailbox import HEAD_WORDS, MailboxShape, checksum


def _words_at(address: torch.Tensor, *shape: int) -> NDArray[np.int32]:
    return np.ctypeslib.as_array(ctypes.cast(int(address), ctypes.POINTER(ctypes.c_int32)), shape)


def publish(
    x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, directory: Directory, layer: int, mailbox: torch.Tensor
) -> None:
    shape, experts = (
        MailboxShape(ids.shape[1], x.shape[1], len(directory.missed)),
        len(directory.slots) // len(directory.tables),
    )
    gap = 0, shape.route_words - shape.used
    left = ids.masked_fill((directory.tables[layer, 0][ids] != 0) | (ids < 0), experts)
    tokens = torch.cat(
        [torch.nn.functional.pad(part.view(torch.int32), gap) for part in (left, shares)] + [x.view(torch.int32)], 1
    )
    orders = [own.flatten().view(torch.int32) for own in (torch.stack(directory.orders), directory.later[layer])]
    for row, words in zip(_words_at(mailbox, *shape.rows), [*orders, *tokens], strict=False):
        row[0], row[HEAD_WORDS : HEAD_WORDS + len(words)] = checksum(words.numpy(), layer), words.numpy()


def collect(routed: torch.Tensor, sums: torch.Tensor) -> None:
    routed += torch.from_numpy(_words_at(sums, *routed.shape).view(np.float32))
