"""Copy the file's blocks to a device, and rearrange them into strips on the way."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ... import device as devices
from ...support.ggml_types import GgmlType
from ..expert_shape import addresses_in
from ..formats.layouts import GROUP, STRIP, UNUSED, Layout, layout_of
from ..matrices import Bytes, Matrices, stored_bytes
from ..tiles import ceil_div, interpreted, power_of_two
from .launching import launch

_SLAB_BYTES = 1 << 30  # experts are spread over allocations of this size: Alchemist refuses large ones
_UPLOAD_BYTES = 64 << 20


@triton.jit(do_not_specialize=range(3, 11))
def _repack_kernel(
    source: tl.tensor,
    target: tl.tensor,
    pieces: tl.tensor,
    rows: tl.tensor,
    cells: tl.tensor,
    block_bytes: tl.tensor,
    blocks: tl.tensor,
    pieces_per_word: tl.tensor,
    block_groups: tl.tensor,
    record_bytes: tl.tensor,
    head_bytes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program builds one word of BLOCK cells. Nothing is constant, so all types share one binary."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.program_id(1)
    groups = blocks * block_groups
    strips = (rows + 7) // 8
    strip, group, lane = index // (8 * groups), index // 8 % groups, index % 8
    row = strip % strips * 8 + lane
    live = index < cells
    block = source + ((strip // strips * rows + row).to(tl.int64) * blocks + group // block_groups) * block_bytes
    words = tl.num_programs(1)
    recipe = pieces + (group % block_groups * words + word) * pieces_per_word
    value = tl.zeros((BLOCK,), tl.int32)
    done = 0
    while done < pieces_per_word:
        piece = tl.load(recipe + done)
        byte = tl.load(block + (piece & 255), live & (row < rows), other=0).to(tl.int32)
        value |= ((byte >> ((piece >> 8) & 7)) & ((piece >> 16) & 255)) << (piece >> 24)
        done += 1

    start = target + strip.to(tl.int64) * (8 * (groups * record_bytes + blocks * head_bytes))
    head_word = word - (record_bytes + 3) // 4
    is_head = head_word >= 0
    size = tl.minimum(tl.where(is_head, head_bytes, record_bytes - 4 * word), 4)
    plane = start + 8 * tl.where(is_head, record_bytes * groups + 4 * head_word * blocks, 4 * word * groups)
    cell = tl.where(is_head, group // block_groups, group) * 8 + lane
    if is_head:
        live = live & (group % block_groups == 0)
    if size == 4:
        tl.store(plane.to(tl.pointer_type(tl.int32)) + cell, value, live)
    if (size & 2) != 0:
        tl.store(plane.to(tl.pointer_type(tl.int16)) + cell, value.to(tl.int16), live)
    if (size & 1) != 0:
        tl.store(plane + (size & 2) * 8 * groups + cell, (value >> ((size & 2) * 8)).to(tl.uint8), live)


def repack_reference(source: torch.Tensor, layout: Layout, block_bytes: int) -> torch.Tensor:
    """uint8 [matrices, rows, row bytes] in the file's layout, as the flat bytes of its strips."""
    source = torch.nn.functional.pad(source, (0, 0, 0, -source.shape[1] % STRIP))
    blocks = source.reshape(-1, STRIP, source.shape[2] // block_bytes, block_bytes).transpose(1, 2)
    places = torch.arange(8)
    bits = torch.nn.functional.pad(((blocks[..., None] >> places) & 1).flatten(-2), (0, 1))  # UNUSED reads a zero

    def gather(indices: np.ndarray) -> torch.Tensor:
        return (bits[..., torch.from_numpy(indices)].unflatten(-1, (-1, 8)) << places).sum(-1).to(torch.uint8)

    records = gather(layout.records).transpose(2, 3)
    sizes = [4] * (layout.record_bytes // 4) + [layout.record_bytes & 2, layout.record_bytes & 1]
    planes = [*records.split(sizes, dim=-1), *(gather(layout.head).split(4, dim=-1) if layout.head_bytes else [])]
    return torch.cat([plane.flatten(1) for plane in planes], dim=1).flatten()


def _runs(sources: Sequence[int]) -> list[int]:
    """A word's bits as runs that each lie in one source byte: byte | bit << 8 | mask << 16 | place << 24."""
    runs: list[list[int]] = []
    for place, bit in enumerate(sources):
        if bit == UNUSED:
            continue
        if place and bit % 8 and sources[place - 1] == bit - 1:
            runs[-1][2] += 1
        else:
            runs.append([bit, place, 1])
    return [bit // 8 | bit % 8 << 8 | (1 << length) - 1 << 16 | place << 24 for bit, place, length in runs]


@functools.cache
def _pieces(layout: Layout, device: torch.device) -> torch.Tensor:
    """int32 [groups per block, words of the record and the head, runs]; spare runs have an empty mask."""
    head = layout.head.tolist()
    groups = [
        [_runs(bits[start : start + 32]) for bits in (record, head) for start in range(0, len(bits), 32)]
        for record in layout.records.tolist()
    ]
    longest = max(len(runs) for words in groups for runs in words)
    table = [[runs + [0] * (longest - len(runs)) for runs in words] for words in groups]
    return torch.tensor(table, dtype=torch.int32, device=device)


def repack(source: torch.Tensor, target: torch.Tensor, kind: GgmlType) -> None:
    """Write uint8 [matrices, rows, row bytes] to the start of `target`, each matrix in whole strips."""
    layout = layout_of(kind.name)
    count, rows, row_bytes = source.shape
    block_bytes = kind.size_of([layout.block_groups * GROUP])
    blocks = row_bytes // block_bytes
    cells = count * ceil_div(rows, STRIP) * STRIP * blocks * layout.block_groups
    pieces = _pieces(layout, target.device)
    block = min(power_of_two(cells), 1 << 16) if interpreted(target.device) else 512
    launch(
        _repack_kernel, (ceil_div(cells, block), pieces.shape[1]),
        source, target, pieces, rows, cells, block_bytes, blocks, pieces.shape[2],
        layout.block_groups, layout.record_bytes, layout.head_bytes, block,
    )  # fmt: skip


def store(parts: Sequence[Bytes], kind: GgmlType, columns: int, device: torch.device) -> list[Matrices]:
    """Put arrays of [matrices, rows, row bytes] on the device. Dense ones are joined, to share a launch."""
    count = len(parts[0])
    if len(parts) > 1 and (count > 1 or any(part.shape[1] % STRIP for part in parts[:-1])):
        return [stored for part in parts for stored in store([part], kind, columns, device)]
    rows = sum(part.shape[1] for part in parts)
    size = stored_bytes(kind, rows, columns)
    devices.check_allocation(size, device, f"a {kind.name} matrix of {rows} x {columns}", "use a smaller type for it")
    per_slab = max(_SLAB_BYTES // size, 1)
    slabs: list[torch.Tensor] = []
    for first in range(0, count, per_slab):
        held = min(per_slab, count - first)
        slab = torch.empty(held * size, dtype=torch.uint8, device=device)
        written = 0
        for part in parts:
            for piece in _upload_pieces(part[first : first + held]):
                repack(devices.upload(piece, device), slab[written:], kind)
                written += len(piece) * stored_bytes(kind, piece.shape[1], columns)
        slabs.append(slab)
    return [Matrices(kind, rows, columns, address_table(slabs, size), tuple(slabs))]


def address_table(slabs: Sequence[torch.Tensor], size: int) -> torch.Tensor:
    """Where each matrix of `size` bytes starts."""
    return torch.from_numpy(np.concatenate([addresses_in(slab.view(-1, size)) for slab in slabs])).to(slabs[0].device)


def _upload_pieces(matrices: Bytes) -> list[Bytes]:
    """Several small matrices at a time, or a large one some strips at a time."""
    count, rows, row_bytes = matrices.shape
    if together := _UPLOAD_BYTES // (rows * row_bytes):
        return [matrices[first : first + together] for first in range(0, count, together)]
    step = max(_UPLOAD_BYTES // row_bytes // STRIP, 1) * STRIP
    return [matrices[i : i + 1, first : first + step] for i in range(count) for first in range(0, rows, step)]
