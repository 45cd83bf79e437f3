"""The matmul in which each head of latent attention has its own rows."""

from __future__ import annotations

import numpy as np
import torch

from ..matrices import DECODE_ROWS, Matrices, pad_to_groups
from . import prefill, workers
from .matmul import _multiply
from .rows import geometry, operand_of


def head_matmul(x: torch.Tensor, weights: Matrices, out: torch.Tensor, exact: bool, chunk: int = 0) -> None:
    """Each head is multiplied as an expert is, whose routes are that head of every token."""
    (tokens, heads, _), (_, _, _, row_bytes) = x.shape, geometry(weights)
    rows, inputs = weights.rows // heads, pad_to_groups(x[:, :, : weights.columns].flatten(0, 1)).contiguous()
    by_head = Matrices(weights.kind, rows, weights.columns, weights.table + torch.arange(heads) * rows * row_bytes, ())
    numbers = np.arange(heads)
    spans = np.stack([numbers, numbers * tokens, (numbers + 1) * tokens], 1)
    order, results = (numbers[:, None] + np.arange(tokens) * heads).ravel(), x.new_empty(tokens * heads, rows)
    if (chunk or tokens) > DECODE_ROWS:
        prefill.multiply(prefill.prepare(inputs, spans, order, [by_head], exact), [by_head], exact, results)
    else:
        routes = spans, order, inputs.data_ptr(), len(inputs)
        with workers.turn:
            _multiply(workers.count(), operand_of(by_head, exact), *routes, results.data_ptr(), 4 * rows)
    out.unflatten(1, (heads, -1))[:, :, :rows] = results.unflatten(0, (tokens, heads))
