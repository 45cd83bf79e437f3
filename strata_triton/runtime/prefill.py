"""A prefill chunk's forward pass, which fixes the order in which blocks meet its micro-batches."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..device import phases
from ..models.base import CausalLM
from ..models.batch import ForwardBatch, concatenated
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
