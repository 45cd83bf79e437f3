"""Dequantize a dense matrix, or a few experts at a time, into one buffer, for the paths that are not fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from ..formats.planes import load_cells
from ..matrices import Matrices
from ..paths import staged_experts
from ..tiles import ceil_div, interpreted, power_of_two
from .dequantize import scaled
from .launching import launch
from .operands import operand, uses_ptx
from .results import GAIN
from .routing import SortedRoutes


@triton.jit(do_not_specialize=["first"])
def _stage_kernel(
    table: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    experts: tl.tensor,
    bounds: tl.tensor,
    staging: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(1)
    if experts is None:  # then `table` is the one matrix
        matrix = table
    else:
        expert = tl.load(experts + first + slot)
        if tl.load(bounds + expert) == tl.load(bounds + expert + 1):
            return
        matrix = tl.load(table + expert).to(tl.pointer_type(tl.uint8))
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # in the order of the strips
    row, group = cell // (8 * GROUPS) * 8 + cell % 8, cell // 8 % GROUPS
    record, head = load_cells(matrix, tl.minimum(row, ROWS - 1), group, GROUPS, LAYOUT)
    weights = scaled(DECODE(record, head, codebook, PTX), GAIN, staging.dtype.element_ty)
    target = staging + slot.to(tl.int64) * SLOT_STRIDE + (row * GROUPS + group)[:, None] * 32
    tl.store(target + tl.arange(0, 32)[None, :], weights, (row < ROWS)[:, None])


def staging_slots(parts: Sequence[Matrices], dtype: torch.dtype) -> int:
    """The most experts in a batch."""
    return staged_experts(len(parts) * parts[0].rows * parts[0].groups * 32 * dtype.itemsize)


def _programs(matrix: Matrices) -> tuple[int, int]:
    """Count the programs that stage one matrix, and the cells of each."""
    cells = ceil_div(matrix.rows, 8) * 8 * matrix.groups
    block = min(power_of_two(cells), 1 << 14) if interpreted(matrix.table.device) else 128
    return ceil_div(cells, block), block


def stage_dense(weights: Matrices) -> torch.Tensor:
    """Return a dense matrix times GAIN, in float16."""
    device, (programs, block) = weights.table.device, _programs(weights)
    staging = torch.empty(weights.rows, weights.groups * 32, dtype=torch.float16, device=device)
    launch(
        _stage_kernel, (programs, 1),
        *operand(weights, routed=False), uses_ptx(device), None, None, staging, 0,
        weights.rows, weights.groups, 0, block,
    )  # fmt: skip
    return staging


def stage(
    parts: Sequence[Matrices], experts: torch.Tensor, sizes: Sequence[int], routes: SortedRoutes, dtype: torch.dtype
) -> Iterator[tuple[int, torch.Tensor]]:
    """Work through `experts` in batches of these sizes. Yields a batch's first index and its weights times GAIN.

    Those are [experts, parts, rows, columns], always in the same buffer. An idle expert's slot is left as it was.
    """
    device, rows, groups = experts.device, parts[0].rows, parts[0].groups
    staging = torch.empty(max(sizes), len(parts), rows, groups * 32, dtype=dtype, device=device)
    targets = staging.unbind(1)
    programs, block = _programs(parts[0])
    first = 0
    for size in sizes:
        for part, target in zip(parts, targets, strict=True):
            launch(
                _stage_kernel, (programs, size),
                *operand(part, routed=True), uses_ptx(device), experts, routes.bounds, target, first,
                rows, groups, staging.stride(0), block,
            )  # fmt: skip
        yield first, staging[:size]
        first += size


def stage_reference(parts: Sequence[torch.Tensor], experts: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One batch, from dequantized [experts, rows, columns]."""
    return (torch.stack([part[experts] for part in parts], 1) * GAIN.value).to(dtype)
