"""The exchange with the host in a decode step with a CPU share. Its buffers are given by their addresses."""

from __future__ import annotations

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray

from ..mailbox import HEAD_WORDS, MailboxShape, checksum
from ..slot_table import SlotTable


def _words_at(address: torch.Tensor, *shape: int) -> NDArray[np.int32]:
    return np.ctypeslib.as_array(ctypes.cast(int(address), ctypes.POINTER(ctypes.c_int32)), shape)


def publish(
    x: torch.Tensor,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    slot_table: SlotTable,
    layer: int,
    mailbox: torch.Tensor,
) -> None:
    shape, experts = (
        MailboxShape(ids.shape[1], x.shape[1], len(slot_table.missed)),
        len(slot_table.slots) // len(slot_table.tables),
    )
    gap = 0, shape.route_words - shape.used
    left = ids.masked_fill((slot_table.tables[layer, 0][ids] != 0) | (ids < 0), experts)
    tokens = torch.cat(
        [torch.nn.functional.pad(part.view(torch.int32), gap) for part in (left, routing_weights)]
        + [x.view(torch.int32)],
        1,
    )
    copy_list = [
        listed.flatten().view(torch.int32) for listed in (torch.stack(slot_table.copy_list), slot_table.later[layer])
    ]
    for row, words in zip(_words_at(mailbox, *shape.rows), [*copy_list, *tokens], strict=False):
        row[0], row[HEAD_WORDS : HEAD_WORDS + len(words)] = checksum(words.numpy(), layer), words.numpy()


def collect(routed: torch.Tensor, sums: torch.Tensor) -> None:
    routed += torch.from_numpy(_words_at(sums, *routed.shape).view(np.float32))
