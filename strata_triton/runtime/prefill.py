"""Prefill's forward passes, which fix the order in which blocks meet chunks and micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..device import phases
from ..models.base import CausalLM
from ..models.batch import ForwardBatch, Ready, concatenated
from ..models.cache import Cache


def prefill(
    model: CausalLM, batch: ForwardBatch, cache: Cache, micro_batches: Sequence[ForwardBatch] = ()
) -> torch.Tensor:
    """Run a chunk through the model, and return its final hidden states.

    If the chunk is also given as `micro_batches`, those go through each block in turn. A block leaves its experts
    pending, so a peer computes one micro-batch's while the main card does the next one's attention.
    """
    phases.begin("embedding")
    parts = [(model.embed(part, cache), part) for part in micro_batches or [batch]]
    for block in model.blocks:
        for state, part in parts:
            block.forward(state, part, cache)
    hidden, features = list[torch.Tensor](), list[torch.Tensor]()
    for state, part in parts:
        hidden.append(model.norm(state, part, cache))
        if model.draft_head:
            features.append(model.draft_head.features(state, hidden[-1]))
    if model.draft_head:
        model.draft_head.follow(concatenated(features), batch, cache)
    return concatenated(hidden)


def prefill_group(
    model: CausalLM, chunks: Sequence[ForwardBatch], cache: Cache, between_blocks: Callable[[], None]
) -> list[torch.Tensor]:
    """Run consecutive chunks through each block in turn, and return each one's final hidden states.

    Every chunk meets the same kernels, and the same cache, as it would alone. So the bits are the same too.
    """
    phases.begin("embedding")
    parts = [(model.embed(chunk, cache), chunk) for chunk in chunks]
    for block in model.blocks:
        between_blocks()
        for state, chunk in parts:
            block.forward(state, chunk, cache)
        for state, _ in parts:  # all are done with this block's experts before the next one's replace them
            state.pending = Ready(state.take_pending().wait())
    hidden = []
    while parts:
        state, chunk = parts.pop(0)
        hidden.append(model.norm(state, chunk, cache))
        if model.draft_head:
            model.draft_head.follow(model.draft_head.features(state, hidden[-1]), chunk, cache)
    return hidden
