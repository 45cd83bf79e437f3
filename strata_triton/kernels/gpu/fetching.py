"""Copy experts from wherever their raw bytes are, pinned host memory included, into slots, and repack them."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..expert_shape import CopyList, Part
from ..formats.intrinsics import await_inputs
from ..formats.layouts import GROUP, STRIP, UNUSED, layout_of
from ..matrices import padded_columns
from ..tiles import FetchTile, ceil_div, fetch_tile
from .barrier import barrier
from .launching import launch, note_call


@triton.jit(do_not_specialize=["raw_offset", "slot_offset", "strips"])
def _fetch_kernel(
    number: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    scratch: tl.tensor,
    raw_offset: tl.tensor,
    slot_offset: tl.tensor,
    strips: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    LAYOUT: tl.constexpr,
    RECIPE: tl.constexpr,
    STRIPS: tl.constexpr,
    LANES: tl.constexpr,
    COPIED: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """The programs take runs of STRIPS strips in turn. Each crosses the bus in whole lines, into `scratch`.

    Then a thread rebuilds a block at a time, with all its shifts and masks known to the compiler.
    """
    await_inputs(OVERLAP)
    RECORD: tl.constexpr = LAYOUT & 255
    HEAD: tl.constexpr = (LAYOUT >> 8) & 255
    GROUPS: tl.constexpr = LAYOUT >> 16
    RECORD_WORDS: tl.constexpr = (RECORD + 3) // 4
    PLANE: tl.constexpr = 8 * GROUPS * BLOCKS
    STRIP_WORDS: tl.constexpr = BLOCKS * BLOCK_BYTES  # of 8 bytes, since a strip has 8 rows
    runs = (strips + STRIPS - 1) // STRIPS
    buffer = scratch + tl.program_id(0) * (STRIPS * STRIP_WORDS)
    task, tasks = tl.program_id(0), tl.load(number).to(tl.int32) * runs
    while task < tasks:
        first = task % runs * STRIPS
        held = tl.minimum(strips - first, STRIPS)
        source = tl.load(sources + task // runs) + raw_offset + first * (8 * STRIP_WORDS)
        target = tl.load(targets + task // runs) + slot_offset + first * (PLANE * RECORD + 8 * BLOCKS * HEAD)
        start = -((source >> 3) & 15).to(tl.int32)
        while start < held * STRIP_WORDS:
            word = start + tl.arange(0, COPIED)
            within = (word >= 0) & (word < held * STRIP_WORDS)
            tl.store(buffer + word, tl.load(source.to(tl.pointer_type(tl.int64)) + word, within), within)
            start += COPIED
        barrier()

        start = 0
        while start < held * 8 * BLOCKS:
            index = start + tl.arange(0, LANES)
            live = index < held * 8 * BLOCKS
            strip, block, row = index // (8 * BLOCKS), index // 8 % BLOCKS, index % 8
            raw = (
                buffer.to(tl.pointer_type(tl.uint8))
                + tl.where(live, (strip * 8 + row) * BLOCKS + block, 0) * BLOCK_BYTES
            )
            words = _load_block(raw, BLOCK_BYTES)
            out = target.to(tl.pointer_type(tl.uint8)) + strip * (PLANE * RECORD + 8 * BLOCKS * HEAD)
            for built in tl.static_range(GROUPS * RECORD_WORDS + (HEAD + 3) // 4):
                value = tl.zeros((LANES,), tl.int32)
                for term in tl.static_range(RECIPE.value.ends[built], RECIPE.value.ends[built + 1]):
                    moved = words[RECIPE.value.words[term]] << RECIPE.value.left[term] >> RECIPE.value.right[term]
                    value |= moved & RECIPE.value.masks[term]
                if built < GROUPS * RECORD_WORDS:
                    cell = (block * GROUPS + built // RECORD_WORDS) * 8 + row
                    plane = out + built % RECORD_WORDS * 4 * PLANE
                    _store_word(plane, cell, value, live, RECORD - built % RECORD_WORDS * 4, PLANE)
                else:
                    plane = out + RECORD * PLANE + (built - GROUPS * RECORD_WORDS) * 32 * BLOCKS
                    _store_word(plane, block * 8 + row, value, live, HEAD, PLANE)
            start += LANES
        barrier()
        task += tl.num_programs(0)


@triton.jit
def _load_block(raw: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """Load a block as int32 words, in loads as wide as the blocks' alignment allows."""
    words: tl.tuple = ()
    for word in tl.static_range((BYTES + 3) // 4):
        if BYTES % 4 == 0:
            value = tl.load(raw.to(tl.pointer_type(tl.int32)) + word)
        elif BYTES % 2 == 0:
            value = tl.load(raw.to(tl.pointer_type(tl.uint16)) + 2 * word).to(tl.int32)
            if 4 * word + 2 < BYTES:
                value |= tl.load(raw.to(tl.pointer_type(tl.uint16)) + (2 * word + 1)).to(tl.int32) << 16
        else:
            value = tl.load(raw + 4 * word).to(tl.int32)
            for byte in tl.static_range(1, 4):
                if 4 * word + byte < BYTES:
                    value |= tl.load(raw + (4 * word + byte)).to(tl.int32) << (8 * byte)
        words = words + (value,)
    return words


@triton.jit
def _store_word(
    plane: tl.tensor, cell: tl.tensor, value: tl.tensor, live: tl.tensor, BYTES: tl.constexpr, CELLS: tl.constexpr
) -> None:
    """Under four BYTES go to a 16-bit plane and then an 8-bit one."""
    if BYTES >= 4:
        tl.store(plane.to(tl.pointer_type(tl.int32)) + cell, value, live)
    else:
        if BYTES >= 2:
            tl.store(plane.to(tl.pointer_type(tl.int16)) + cell, value.to(tl.int16), live)
        if BYTES % 2 == 1:
            tl.store(plane + (BYTES - 1) * CELLS + cell, (value >> (8 * (BYTES - 1))).to(tl.uint8), live)


@dataclass(frozen=True, eq=False)
class _Recipe:
    """Each word of a block's records and head is an OR of terms: a word of the file's block, shifted and masked."""

    ends: tuple[tl.constexpr, ...]  # of each word's terms
    words: tuple[tl.constexpr, ...]
    left: tuple[tl.constexpr, ...]
    right: tuple[tl.constexpr, ...]
    masks: tuple[tl.constexpr, ...]

    @property
    def value(self) -> _Recipe:
        """The compiler wraps a constant, and Triton 3.3 cannot index the wrapper. The interpreter wraps nothing."""
        return self


@functools.cache
def _recipe(name: str) -> _Recipe:
    layout, ends, terms = layout_of(name), [0], list[tuple[int, int, int, int]]()
    for bits in [*layout.records.tolist(), layout.head.tolist()]:
        for start in range(0, len(bits), 32):
            masks: dict[tuple[int, int], int] = defaultdict(int)
            for place, bit in enumerate(bits[start : start + 32]):
                if bit != UNUSED:
                    masks[bit // 32, place - bit % 32] |= 1 << place
            terms += [(word, max(by, 0), max(-by, 0), mask - (mask >> 31 << 32)) for (word, by), mask in masks.items()]
            ends.append(len(terms))
    return _Recipe(*(tuple(map(tl.constexpr, numbers)) for numbers in (ends, *zip(*terms, strict=True))))


def _strips_at_once(part: Part, tile: FetchTile) -> int:
    return max(tile.bytes // (STRIP * part.row_bytes), 1)


def fetch_scratch(part: Part, device: torch.device, from_host: bool, background: bool = False) -> torch.Tensor:
    """Allocate `fetch`'s scratch memory, with a row for each of its programs."""
    tile = fetch_tile(device, from_host)
    programs = tile.copying_programs if background else tile.programs
    return torch.empty(programs, _strips_at_once(part, tile) * part.row_bytes, dtype=torch.int64, device=device)


def fetch(
    copy_list: CopyList, part: Part, from_host: bool, background: bool = False, scratch: torch.Tensor | None = None
) -> None:
    """Fetch one matrix of each listed expert. The reference is `repack_reference`.

    The kernel is compiled per type, to keep up with the bus.
    """
    note_call(fetch, copy_list, part, from_host, background, scratch)
    device, layout = copy_list.number.device, layout_of(part.kind.name)
    blocks = padded_columns(part.columns) // (GROUP * layout.block_groups)
    tile = fetch_tile(device, from_host)
    if scratch is None:
        scratch = fetch_scratch(part, device, from_host, background)
    launch(
        _fetch_kernel, (len(scratch),),
        *copy_list, scratch, part.raw_offset, part.slot_offset, ceil_div(part.rows, STRIP),
        blocks, part.row_bytes // blocks, layout.key, _recipe(part.kind.name), _strips_at_once(part, tile),
        tile.lanes, tile.copied, **tile.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["words"])
def _copy_kernel(
    number: tl.tensor, sources: tl.tensor, targets: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = (words + BLOCK - 1) // BLOCK
    task, tasks = tl.program_id(0), tl.load(number).to(tl.int32) * blocks
    while task < tasks:
        word = task % blocks * BLOCK + tl.arange(0, BLOCK)
        source = tl.load(sources + task // blocks).to(tl.pointer_type(tl.int64))
        target = tl.load(targets + task // blocks).to(tl.pointer_type(tl.int64))
        tl.store(target + word, tl.load(source + word, word < words), word < words)
        task += tl.num_programs(0)


def copy_experts(copy_list: CopyList, size: int, from_host: bool) -> None:
    """Copy experts' bytes as they are. On an H100 this moves scattered ones a tenth faster than a transfer each."""
    note_call(copy_experts, copy_list, size, from_host)
    tile = fetch_tile(copy_list.number.device, from_host)
    launch(_copy_kernel, (tile.copying_programs,), *copy_list, size // 8, tile.copied, **tile.options)
