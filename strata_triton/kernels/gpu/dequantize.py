"""Rows of quantized matrices as float32: embeddings, and `QuantTensor.dequantize`.

The reference is `values_of` in `formats/samples.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ...support.ggml_types import GgmlType
from ..formats.planes import load_cells
from ..formats.unpack import shifted
from ..matrices import Matrices, padded_columns, stored_bytes
from ..tiles import ceil_div, interpreted, power_of_two
from .launching import launch, note_call
from .operands import format_of, uses_ptx
from .repack import repack


@triton.jit
def scaled(decoded: tl.tuple, GAIN: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """A decoder's result as [cells, 32] weights times GAIN, with the scale applied in precision KIND."""
    CELLS: tl.constexpr = decoded[1].shape[0]
    PARTS: tl.constexpr = decoded[1].shape[1]
    codes = tl.reshape(shifted(decoded), (CELLS, PARTS, 32 // PARTS))
    scales = (decoded[1] * GAIN).to(KIND)[:, :, None]
    if len(decoded) < 4:
        weights = codes * scales
    elif tl.float32 == KIND:  # rounded as ggml rounds it
        weights = (codes + decoded[3]) * scales + (decoded[2] * GAIN)[:, :, None]
    else:
        weights = codes * scales + ((decoded[2] + decoded[3] * decoded[1]) * GAIN).to(KIND)[:, :, None]
    return tl.reshape(weights.to(KIND), (CELLS, 32))


@triton.jit(do_not_specialize=["count", "rows"])
def _dequantize_kernel(
    table: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    wanted: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, matrix = tl.minimum(cell // GROUPS, count - 1), table
    if wanted is not None:  # otherwise `table` is one matrix, and all its rows are wanted
        row = tl.load(wanted + row)
        matrix = tl.load(table + row // rows).to(tl.pointer_type(tl.uint8))
    record, head = load_cells(matrix, (row % rows).to(tl.int32), (cell % GROUPS).to(tl.int32), GROUPS, LAYOUT)
    weights = scaled(DECODE(record, head, codebook, PTX), 1.0, tl.float32)
    tl.store(out + cell[:, None] * 32 + tl.arange(0, 32)[None, :], weights, (cell // GROUPS < count)[:, None])


def _dequantize(
    source: torch.Tensor, kind: GgmlType, rows: int, columns: int, wanted: torch.Tensor | None
) -> torch.Tensor:
    count, groups, device = rows if wanted is None else len(wanted), padded_columns(columns) // 32, source.device
    out = torch.empty(count, groups * 32, dtype=torch.float32, device=device)
    block = min(power_of_two(count * groups), 1 << 14) if interpreted(device) else 128
    launch(
        _dequantize_kernel, (ceil_div(count * groups, block),),
        source, *format_of(kind.name, device), uses_ptx(device), wanted, out, count, rows, groups, block,
    )  # fmt: skip
    return out[:, :columns].contiguous()


def dequantize_rows(weights: Matrices, wanted: torch.Tensor) -> torch.Tensor:
    """float32 [len(wanted), columns]. Rows are numbered through all the matrices."""
    note_call(dequantize_rows, weights, wanted)
    return _dequantize(weights.table, weights.kind, weights.rows, weights.columns, wanted)


def expand(raw: torch.Tensor, kind: GgmlType, columns: int) -> torch.Tensor:
    """float32 [rows, columns] from uint8 [rows, row bytes] in the file's layout."""
    note_call(expand, raw, kind, columns)
    strips = torch.empty(stored_bytes(kind, len(raw), columns), dtype=torch.uint8, device=raw.device)
    repack(raw[None], strips, kind)
    return _dequantize(strips, kind, len(raw), columns, None)
