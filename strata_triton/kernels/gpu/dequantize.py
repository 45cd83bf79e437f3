"""Rows of quantized matrices as float32: embeddings, and `QuantTensor.dequantize`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from gguf import GGMLQuantizationType, quants

from ...ggml_types import GgmlType
from ..formats.planes import load_cells
from ..matrices import Matrices
from .operands import operand
from .tiles import ceil_div, interpreted, power_of_two


@triton.jit
def scaled(decoded: tl.tuple, GAIN: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """A decoder's result as [cells, 32] weights times GAIN, with the scale applied in precision KIND."""
    CELLS: tl.constexpr = decoded[1].shape[0]
    PARTS: tl.constexpr = decoded[1].shape[1]
    codes = tl.reshape(decoded[0], (CELLS, PARTS, 32 // PARTS))
    scales = (decoded[1] * GAIN).to(KIND)[:, :, None]
    if len(decoded) == 3:
        weights = codes * scales + (decoded[2] * GAIN).to(KIND)[:, :, None]
    else:
        weights = codes * scales
    return tl.reshape(weights.to(KIND), (CELLS, 32))


@triton.jit(do_not_specialize=["count", "rows"])
def _dequantize_kernel(
    table: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    wanted: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(wanted + tl.minimum(cell // GROUPS, count - 1))
    matrix = tl.load(table + row // rows).to(tl.pointer_type(tl.uint8))
    record, head = load_cells(matrix, (row % rows).to(tl.int32), (cell % GROUPS).to(tl.int32), GROUPS, LAYOUT)
    weights = scaled(DECODE(record, head, codebook), 1.0, tl.float32)
    tl.store(out + cell[:, None] * 32 + tl.arange(0, 32)[None, :], weights, (cell // GROUPS < count)[:, None])


def dequantize_rows(weights: Matrices, wanted: torch.Tensor) -> torch.Tensor:
    """float32 [len(wanted), columns]. Rows are numbered through all the matrices."""
    cells = len(wanted) * weights.groups
    out = torch.empty(len(wanted), weights.groups * 32, dtype=torch.float32, device=wanted.device)
    block = min(power_of_two(cells), 1 << 14) if interpreted(wanted.device) else 128
    _dequantize_kernel[(ceil_div(cells, block),)](
        *operand(weights, routed=True), wanted, out, len(wanted), weights.rows, weights.groups, block
    )
    return out[:, : weights.columns].contiguous()


def dequantize_twin(raw: torch.Tensor, kind: GgmlType) -> torch.Tensor:
    """uint8 [..., row bytes] in the file's layout as float32 [..., columns]. `gguf` knows all types but one."""
    if kind.name != "Q2_0":
        return torch.from_numpy(quants.dequantize(raw.numpy(), GGMLQuantizationType(kind.number)).copy())
    blocks = raw.reshape(-1, kind.block_bytes)
    codes = (blocks[:, 2:, None] >> torch.arange(0, 8, 2)) & 3
    scales = blocks[:, :2].contiguous().view(torch.float16).float()
    return ((codes.flatten(1) - 1) * scales).reshape(*raw.shape[:-1], -1)
