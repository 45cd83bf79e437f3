"""The part of the vocabulary that a draft head chooses from. It follows the conversation, in whatever script.

The whole output matrix would take most of a draft's time. So the device holds a copy of some pages of its rows, and the
same pages of the embedding table, from which it feeds a draft back to the head.
"""

from __future__ import annotations

from collections import OrderedDict

import numpy as np
import torch

from .. import device as devices
from ..kernels.matrices import stored_bytes
from ..kernels.sampling import TOKEN_PAGE, UNSET
from ..models.base import DraftHead

HELD_PAGES = 512
_PAGES_AT_ONCE = 8  # that come in during one step, so that a prompt's pages delay no step by much


def held_bytes(head: DraftHead, repacked: bool) -> int:
    """Return the size of the copies. A small vocabulary is held whole, and needs no copy of the output matrix."""
    (output,), (_, vocabulary, row_bytes) = head.output.tensors, head.embedding.tensor.data.shape
    if vocabulary <= (tokens := HELD_PAGES * TOKEN_PAGE):
        return vocabulary * row_bytes
    matrix = stored_bytes(output.kind, tokens, output.columns) if repacked else tokens * output.data.shape[2]
    return tokens * row_bytes + matrix


class DraftVocabulary:
    """It starts with the lowest ids, which a tokenizer gives to its commonest tokens. The least recent page leaves."""

    def __init__(self, head: DraftHead) -> None:
        self._backend, self._table, device = head.backend, head.embedding.tensor, head.backend.device
        _, vocabulary, row_bytes = self._table.data.shape
        tokens, all_pages = min(vocabulary, HELD_PAGES * TOKEN_PAGE), -(-vocabulary // TOKEN_PAGE)
        self._whole_pages, held = vocabulary // TOKEN_PAGE, min(all_pages, HELD_PAGES)
        self._is_whole, self._matrices = tokens == vocabulary, head.output._matrices
        self.embeddings = devices.upload(self._table.data[:, :tokens], device)[0]
        if not self._is_whole:
            (output,), (whole,) = head.output.tensors, self._matrices
            rows = output.data[:, :tokens].copy()  # the CPU's kernels use it in place
            self._matrices = self._backend.kernels.store([rows], output.kind, output.columns, device)
            # In both backends' layouts, a page's rows are consecutive bytes.
            self._all_rows, self._held_rows = whole.memory[0].reshape(-1), self._matrices[0].memory[0].reshape(-1)
            self._staging = devices.host_buffer((_PAGES_AT_ONCE, TOKEN_PAGE, row_bytes), torch.uint8, device)
        for tensor in (self._table, *head.output.tensors) if device.type != "cpu" else ():
            tensor.mapped.release_pages()

        self._host_pages = devices.host_buffer((held,), torch.int32, device).copy_(torch.arange(held))
        self._host_slots = devices.host_buffer((all_pages,), torch.int32, device).fill_(UNSET)
        self._host_slots[:held] = self._host_pages
        self.pages = self._host_pages.to(device, copy=True)  # by slot
        self.slots = self._host_slots.to(device, copy=True)  # by page
        self._slot_of = OrderedDict((page, page) for page in reversed(range(held)))  # the least recent first
        self._wanted: dict[int, None] = {}  # the most urgent last
        self._copied = devices.Fence(device)

    def holds(self, token: int) -> bool:
        return token // TOKEN_PAGE in self._slot_of

    def logits(self, hidden: torch.Tensor, chunk: int) -> torch.Tensor:
        """Compute the logits of the tokens in `pages`."""
        return self._backend.kernels.linear(hidden, self._matrices, self._backend.exact, chunk)

    def follow(self, tokens: list[int]) -> None:
        """Note the sequences' new tokens, and queue the copies that bring some of their pages in."""
        if self._is_whole:
            return
        self._note(tokens)
        if self._wanted:
            self._bring_in([self._wanted.popitem()[0] for _ in range(min(len(self._wanted), _PAGES_AT_ONCE))])

    def _note(self, tokens: list[int]) -> None:
        pages, counts = np.unique(np.array(tokens, np.int32) // TOKEN_PAGE, return_counts=True)
        for page in pages[counts.argsort(kind="stable")].tolist():
            if page in self._slot_of:
                self._slot_of.move_to_end(page)
            elif page < self._whole_pages:
                self._wanted.pop(page, None)
                self._wanted[page] = None
        if len(self._wanted) > (most := len(self._slot_of) // 2):  # one prompt must not drive all the others out
            self._wanted = dict.fromkeys(list(self._wanted)[-most:])

    def _bring_in(self, pages: list[int]) -> None:
        self._copied.synchronize()  # the last copies read the same pinned buffers
        size, page_of, slot_of = (
            len(self._held_rows) // len(self.pages),
            self._host_pages.numpy(),
            self._host_slots.numpy(),
        )
        for page, staging in zip(pages, self._staging, strict=False):
            self._read_embeddings(page, staging)
            leaving, slot = next(iter(self._slot_of.items()))
            self.embeddings[slot * TOKEN_PAGE : (slot + 1) * TOKEN_PAGE].copy_(staging, non_blocking=True)
            self._held_rows[slot * size : (slot + 1) * size] = self._all_rows[page * size : (page + 1) * size]
            page_of[slot], slot_of[leaving], slot_of[page] = page, UNSET, slot
            self._slot_of[page] = self._slot_of.pop(leaving)
        self.pages.copy_(self._host_pages, non_blocking=True)
        self.slots.copy_(self._host_slots, non_blocking=True)
        self._copied.renew()

    def _read_embeddings(self, page: int, out: torch.Tensor) -> None:
        """Read them from the file if they lie there as they are, so that no page of it stays mapped."""
        if (offset := self._table.offset) is None:
            out.numpy()[:] = self._table.data[0, page * TOKEN_PAGE : (page + 1) * TOKEN_PAGE]
        else:
            self._table.mapped.file.read_into(offset + page * out.numel(), [out.numpy().reshape(-1).data])
