"""Dense layers and the expert layer, from the mat-vec or the GEMM."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..matrices import WINDOW, Matrices, pad_to_groups, padded_columns
from .gemm import gemm
from .matvec import matvec
from .routing import combine, combine_twin, sort_routes
from .tiles import gemm_tile


def linear(x: torch.Tensor, parts: Sequence[Matrices], exact: bool) -> torch.Tensor:
    """`x` times the transpose of the parts, which are stacked along their rows."""
    x = pad_to_groups(x)
    out = torch.empty(len(x), sum(part.rows for part in parts), dtype=torch.float32, device=x.device)
    start = 0
    for part in parts:
        target = out[:, start:] if start else out
        if len(x) <= WINDOW:
            matvec(x, part, target)
        else:
            gemm(x, part, target, gemm_tile(x.device, len(x), routed=False, exact=exact), exact)
        start += part.rows
    return out


def linear_twin(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return x @ weights.T


def expert_ffn(
    x: torch.Tensor,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
    ids: torch.Tensor,
    shares: torch.Tensor,
    exact: bool,
    always_gemm: bool = False,
) -> torch.Tensor:
    experts, routes, hidden_width = len(gate.table), ids.numel(), padded_columns(gate.rows)
    x = pad_to_groups(x)
    hidden = (torch.empty if hidden_width == gate.rows else torch.zeros)(
        routes, hidden_width, dtype=torch.float32, device=x.device
    )
    results = torch.empty(routes, down.rows, dtype=torch.float32, device=x.device)
    if len(x) <= WINDOW and not always_gemm:
        matvec(x, gate, hidden, ids, up)
        matvec(hidden, down, results, ids)
    else:
        tile = gemm_tile(x.device, routes / experts, routed=True, exact=exact)
        by_expert = sort_routes(ids, experts, tile.tokens)
        gemm(x, gate, hidden, tile, exact, by_expert, up)
        gemm(hidden, down, results, tile, exact, by_expert)
    return combine(results, ids, shares, experts)


def expert_ffn_twin(
    x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """The same from dequantized experts, in the precision of the arguments."""
    results = x.new_zeros(ids.numel(), down.shape[1])
    for expert in ids.unique().tolist():
        routes = (ids.flatten() == expert).nonzero().flatten()
        rows = x[routes // ids.shape[1]]
        hidden = torch.nn.functional.silu(rows @ gate[expert].T) * (rows @ up[expert].T)
        results[routes] = hidden @ down[expert].T
    return combine_twin(results, ids, shares, len(gate))
