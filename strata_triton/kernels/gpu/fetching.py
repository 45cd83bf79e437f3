"""Copy experts from wherever their raw bytes are, pinned host memory included, into slots, and repack them.

`write_back` goes the other way.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

from ..expert_shape import CopyList, Part
from ..formats.intrinsics import await_inputs
from ..formats.layouts import GROUP, STRIP, UNUSED, Bits, Layout, layout_of
from ..matrices import padded_columns
from ..tiles import FetchTile, ceil_div, fetch_tile, write_back_tile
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
        _copy_in_lines(source.to(tl.pointer_type(tl.int64)), buffer, held * STRIP_WORDS, source, COPIED)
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
def _copy_in_lines(
    source: tl.tensor, target: tl.tensor, words: tl.tensor, raw_address: tl.tensor, COPIED: tl.constexpr
) -> None:
    """Copy words of 8 bytes, so that each warp takes whole lines of the side that starts at `raw_address`."""
    start = -((raw_address >> 3) & 15).to(tl.int32)
    while start < words:
        word = start + tl.arange(0, COPIED)
        within = (word >= 0) & (word < words)
        tl.store(target + word, tl.load(source + word, within), within)
        start += COPIED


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
    """Each word of a block in one layout is an OR of terms: a word of it in the other layout, shifted and masked."""

    ends: tuple[tl.constexpr, ...]  # of each word's terms
    words: tuple[tl.constexpr, ...]
    left: tuple[tl.constexpr, ...]
    right: tuple[tl.constexpr, ...]
    masks: tuple[tl.constexpr, ...]

    @property
    def value(self) -> _Recipe:
        """The compiler wraps a constant, and Triton 3.3 cannot index the wrapper. The interpreter wraps nothing."""
        return self


def _stored_bits(layout: Layout) -> Bits:
    """The file's bit in each place of a block's records and head, each of which is padded to whole words."""
    pieces = [*layout.records, layout.head]
    return np.concatenate([np.pad(bits, (0, -len(bits) % 32), constant_values=UNUSED) for bits in pieces])


def _places_of(stored_bits: Bits) -> Bits:
    """Invert `_stored_bits`. A layout holds each of the file's bits exactly once."""
    places = np.flatnonzero(stored_bits != UNUSED)
    return places[np.argsort(stored_bits[places])]


@functools.cache
def _recipe(name: str, inverse: bool = False) -> _Recipe:
    """Return how to build a block's records and head from the file's block, or the `inverse`."""
    stored_bits, ends, terms = _stored_bits(layout_of(name)), [0], list[tuple[int, int, int, int]]()
    bits = (_places_of(stored_bits) if inverse else stored_bits).tolist()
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


def _blocks_per_row(part: Part) -> int:
    return padded_columns(part.columns) // (GROUP * layout_of(part.kind.name).block_groups)


def _scratch(part: Part, tile: FetchTile, programs: int, device: torch.device) -> torch.Tensor:
    return torch.empty(programs, _strips_at_once(part, tile) * part.row_bytes, dtype=torch.int64, device=device)


def fetch_scratch(part: Part, device: torch.device, from_host: bool, background: bool = False) -> torch.Tensor:
    """Allocate `fetch`'s scratch memory, with a row for each of its programs."""
    tile = fetch_tile(device, from_host)
    return _scratch(part, tile, tile.copying_programs if background else tile.programs, device)


def fetch(
    copy_list: CopyList, part: Part, from_host: bool, background: bool = False, scratch: torch.Tensor | None = None
) -> None:
    """Fetch one matrix of each listed expert. The reference is `repack_reference`.

    The kernel is compiled per type, to keep up with the bus.
    """
    note_call(fetch, copy_list, part, from_host, background, scratch)
    device, layout = copy_list.number.device, layout_of(part.kind.name)
    blocks, tile = _blocks_per_row(part), fetch_tile(device, from_host)
    if scratch is None:
        scratch = fetch_scratch(part, device, from_host, background)
    launch(
        _fetch_kernel, (len(scratch),),
        *copy_list, scratch, part.raw_offset, part.slot_offset, ceil_div(part.rows, STRIP),
        blocks, part.row_bytes // blocks, layout.key, _recipe(part.kind.name), _strips_at_once(part, tile),
        tile.lanes, tile.copied, **tile.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["raw_offset", "slot_offset", "strips", "run_strips"])
def _write_back_kernel(
    number: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    scratch: tl.tensor,
    raw_offset: tl.tensor,
    slot_offset: tl.tensor,
    strips: tl.tensor,
    run_strips: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    LAYOUT: tl.constexpr,
    RECIPE: tl.constexpr,
    LANES: tl.constexpr,
    COPIED: tl.constexpr,
) -> None:
    """The programs take runs of strips in turn. A thread rebuilds one of the file's blocks at a time, in `scratch`.

    Then the run crosses the bus in whole lines.
    """
    STORED_BYTES: tl.constexpr = 8 * BLOCKS * ((LAYOUT >> 16) * (LAYOUT & 255) + ((LAYOUT >> 8) & 255))  # of a strip
    STRIP_WORDS: tl.constexpr = BLOCKS * BLOCK_BYTES  # of 8 bytes, since a strip has 8 rows
    runs = (strips + run_strips - 1) // run_strips
    buffer = scratch + tl.program_id(0) * run_strips * STRIP_WORDS
    task, tasks = tl.program_id(0), tl.load(number).to(tl.int32) * runs
    while task < tasks:
        first = task % runs * run_strips
        held = tl.minimum(strips - first, run_strips)
        source = tl.load(sources + task // runs) + slot_offset + first * STORED_BYTES
        target = tl.load(targets + task // runs) + raw_offset + first * (8 * STRIP_WORDS)
        start = 0
        while start < held * 8 * BLOCKS:
            live = start + tl.arange(0, LANES) < held * 8 * BLOCKS
            index = tl.where(live, start + tl.arange(0, LANES), 0)
            strip, block, row = index // (8 * BLOCKS), index // 8 % BLOCKS, index % 8
            planes = source.to(tl.pointer_type(tl.uint8)) + strip * STORED_BYTES
            stored = _load_records(planes, block, row, BLOCKS, LAYOUT)
            words: tl.tuple = ()
            for built in tl.static_range((BLOCK_BYTES + 3) // 4):
                value = tl.zeros((LANES,), tl.int32)
                for term in tl.static_range(RECIPE.value.ends[built], RECIPE.value.ends[built + 1]):
                    moved = stored[RECIPE.value.words[term]] << RECIPE.value.left[term] >> RECIPE.value.right[term]
                    value |= moved & RECIPE.value.masks[term]
                words = words + (value,)
            offset = ((strip * 8 + row) * BLOCKS + block) * BLOCK_BYTES
            _store_block(buffer.to(tl.pointer_type(tl.uint8)), offset, words, live, BLOCK_BYTES)
            start += LANES
        barrier()

        _copy_in_lines(buffer, target.to(tl.pointer_type(tl.int64)), held * STRIP_WORDS, target, COPIED)
        barrier()
        task += tl.num_programs(0)


@triton.jit
def _load_records(
    planes: tl.tensor, block: tl.tensor, row: tl.tensor, BLOCKS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """Load a block's records and then its head from a strip, as int32 words."""
    RECORD: tl.constexpr = LAYOUT & 255
    HEAD: tl.constexpr = (LAYOUT >> 8) & 255
    GROUPS: tl.constexpr = LAYOUT >> 16
    PLANE: tl.constexpr = 8 * GROUPS * BLOCKS
    words: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        cell = (block * GROUPS + group) * 8 + row
        for word in tl.static_range((RECORD + 3) // 4):
            words = words + (_load_word(planes + word * 4 * PLANE, cell, RECORD - word * 4, PLANE),)
    for word in tl.static_range((HEAD + 3) // 4):
        words = words + (_load_word(planes + (RECORD * PLANE + word * 32 * BLOCKS), block * 8 + row, HEAD, PLANE),)
    return words


@triton.jit
def _load_word(plane: tl.tensor, cell: tl.tensor, BYTES: tl.constexpr, CELLS: tl.constexpr) -> tl.tensor:
    """Load what `_store_word` stored."""
    if BYTES >= 4:
        value = tl.load(plane.to(tl.pointer_type(tl.int32)) + cell)
    elif BYTES == 1:
        value = tl.load(plane + cell).to(tl.int32)
    else:
        value = tl.load(plane.to(tl.pointer_type(tl.uint16)) + cell).to(tl.int32)
        if BYTES == 3:
            value |= tl.load(plane + 2 * CELLS + cell).to(tl.int32) << 16
    return value


@triton.jit
def _store_block(buffer: tl.tensor, offset: tl.tensor, words: tl.tuple, live: tl.tensor, BYTES: tl.constexpr) -> None:
    """Store a block's int32 words at any byte `offset` of an aligned buffer.

    Scattered stores cost the same at any width, so only the two ends of a misaligned block take narrow ones.
    """
    raw = buffer + offset
    if BYTES % 4 == 0:
        for word in tl.static_range(BYTES // 4):
            tl.store(raw.to(tl.pointer_type(tl.int32)) + word, words[word], live)
    else:
        skipped = -offset & 3
        aligned = (raw + skipped).to(tl.pointer_type(tl.int32))
        for word in tl.static_range(BYTES // 4):
            low = (words[word] >> (8 * skipped)) & ~(-256 << (24 - 8 * skipped))
            high = words[word + 1] << 8 << (24 - 8 * skipped)  # in two steps, since a shift by 32 is undefined
            tl.store(aligned + word, low | high, live & (skipped <= BYTES - 4 * word - 4))
        if BYTES % 2 == 0:
            half = tl.where(skipped == 0, words[BYTES // 4], words[0]).to(tl.int16)
            tl.store((raw + tl.where(skipped == 0, BYTES - 2, 0)).to(tl.pointer_type(tl.int16)), half, live)
        else:
            for byte in tl.static_range(3):
                tl.store(raw + byte, (words[0] >> (8 * byte)).to(tl.uint8), live & (byte < skipped))
            for byte in tl.static_range(BYTES - 3, BYTES):
                is_left = ((BYTES - skipped) & 3) >= BYTES - byte
                tl.store(raw + byte, (words[byte // 4] >> (8 * (byte % 4))).to(tl.uint8), live & is_left)


def write_back(copy_list: CopyList, part: Part, to_host: bool) -> None:
    """Undo `fetch`: the list's sources are slots, and its targets raw forms. The reference is `unpack_reference`.

    It allocates its scratch memory on the current stream.
    """
    note_call(write_back, copy_list, part, to_host)
    device, layout = copy_list.number.device, layout_of(part.kind.name)
    blocks, tile = _blocks_per_row(part), write_back_tile(device, to_host)
    launch(
        _write_back_kernel, (tile.copying_programs,),
        *copy_list, _scratch(part, tile, tile.copying_programs, device), part.raw_offset, part.slot_offset,
        ceil_div(part.rows, STRIP), _strips_at_once(part, tile), blocks, part.row_bytes // blocks, layout.key,
        _recipe(part.kind.name, inverse=True), tile.lanes, tile.copied, **tile.options,
    )  # fmt: skip


def unpack_reference(strips: torch.Tensor, layout: Layout, blocks: int) -> torch.Tensor:
    """Return uint8 [rows, row bytes] in the file's layout, from the flat bytes of strips with `blocks` in a row."""
    groups, record, head = layout.block_groups, layout.record_bytes, layout.head_bytes
    record_sizes, head_sizes = ([4] * (size // 4) + [size & 2, size & 1] for size in (record, head))
    strips = strips.view(-1, layout.strip_bytes(blocks * groups))
    records, heads = strips.split([STRIP * blocks * groups * record, STRIP * blocks * head], dim=1)

    def bits_of(planes: torch.Tensor, sizes: list[int], cells: int) -> torch.Tensor:
        """[strips, rows, blocks, bits], where a block has `cells` in each plane."""
        apart = planes.split([STRIP * blocks * cells * size for size in sizes], dim=1)
        shaped = [plane.reshape(len(strips), blocks, cells, STRIP, n) for plane, n in zip(apart, sizes, strict=True)]
        return ((torch.cat(shaped, dim=-1).permute(0, 3, 1, 2, 4)[..., None] >> torch.arange(8)) & 1).flatten(3)

    stored = torch.cat([bits_of(records, record_sizes, groups), bits_of(heads, head_sizes, 1)], dim=-1)
    places = torch.from_numpy(np.append(layout.records, layout.head))
    bits = torch.zeros(*stored.shape[:-1], int(places.max()) + 1, dtype=stored.dtype)
    bits[..., places[places != UNUSED]] = stored[..., places != UNUSED]
    return (bits.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8).flatten(2).flatten(0, 1)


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
