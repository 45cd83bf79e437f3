"""Draw a token from each row of logits, without a sort. The references are in `reference/sampling.py`.

The first kernel sums up each block of the vocabulary. The second works from those summaries, and reads only the blocks
whose best token can matter to a filter.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from .. import sampling
from ..sampling import Chain
from ..tiles import ceil_div, interpreted, power_of_two, warps_of
from . import sequences
from .barrier import barrier
from .launching import launch, note_call
from .ordering import key_of

_TEMPERATURE, _TOP_P, _LOG_MIN_P, _TOP_K = map(
    tl.constexpr, (sampling.TEMPERATURE, sampling.TOP_P, sampling.LOG_MIN_P, sampling.TOP_K)
)
_SEED_LOW, _SEED_HIGH, _POSITION, _MASK, _REPLACEMENT = map(
    tl.constexpr, (sampling.SEED_LOW, sampling.SEED_HIGH, sampling.POSITION, sampling.MASK, sampling.REPLACEMENT)
)
_SETTINGS, _BLOCK, _SUMMARIES, _TOKEN_PAGE, _TRAIL = map(
    tl.constexpr, (sampling.SETTINGS, sampling.BLOCK, sampling.SUMMARIES, sampling.TOKEN_PAGE, sampling.TRAIL)
)
_NOT_FINITE, _NONE_ALLOWED = map(tl.constexpr, (sampling.NOT_FINITE, sampling.NONE_ALLOWED))
_LEAST_EXPONENT, _LEAST_TEMPERATURE, _SERIES_LIMIT = map(
    tl.constexpr, (sampling.LEAST_EXPONENT, sampling.LEAST_TEMPERATURE, sampling.SERIES_LIMIT)
)
_FIRST_MIXER, _SECOND_MIXER, _POSITION_STEP = map(tl.constexpr, (*sampling.MIXERS, sampling.POSITION_STEP))
_TABLE_POSITION = sequences.POSITION
_LEAST_KEY = tl.constexpr(-0x7F800000)  # of the least finite float
_NO_COLUMN = tl.constexpr(1 << 24)  # columns below it are exact as floats


@triton.jit
def _float_at(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _FIRST_MIXER
    x = (x ^ (x >> 13)) * _SECOND_MIXER
    return x ^ (x >> 16)


@triton.jit
def _token(pages: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr, IS_DRAFT: tl.constexpr) -> tl.tensor:
    if IS_DRAFT:
        column = tl.load(pages + column // _TOKEN_PAGE, column < COLUMNS, other=0) * _TOKEN_PAGE + column % _TOKEN_PAGE
    return column


@triton.jit
def _scores(values: tl.tensor, token: tl.tensor, settings: tl.tensor) -> tl.tensor:
    """Add Gumbel noise. It is scaled by the temperature, where dividing the logits by a tiny one would overflow."""
    position = tl.load(settings + _POSITION).to(tl.uint32, bitcast=True)
    first = _mix(tl.load(settings + _SEED_LOW).to(tl.uint32, bitcast=True) + position * _POSITION_STEP)
    second = _mix(tl.load(settings + _SEED_HIGH).to(tl.uint32, bitcast=True) ^ first)
    hashes = _mix(_mix(token.to(tl.uint32, bitcast=True) + first) ^ second)
    v = tl.minimum((hashes.to(tl.float32) + 0.5) * (1 / 4294967296), 1 - 1 / 16777216)
    waits = tl.where(v < _SERIES_LIMIT, v * (1 + v * (1 / 2 + v * (1 / 3 + v * 0.25))), -tl.log(1 - v))
    return values - _float_at(settings + _TEMPERATURE) * tl.log(waits)


@triton.jit
def _odds(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    scale = tl.maximum(temperature, _LEAST_TEMPERATURE)
    return tl.exp(tl.maximum(values - _or_zero(peak), scale * _LEAST_EXPONENT) * (1 / scale))


@triton.jit
def _or_zero(peak: tl.tensor) -> tl.tensor:
    """Make the peak of tokens that are all refused safe to subtract."""
    return tl.where(peak > -float("inf"), peak, 0.0)


@triton.jit
def _summarize_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    pages: tl.tensor,
    summaries: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    MASK_WORDS: tl.constexpr,
    IS_DRAFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For each block, store its best logit, its odds beside that, its best score and that score's column.

    A column of -1 stands for a logit that is not finite. A draft also gets the sum of its scores' odds.
    """
    row = tl.program_id(1)
    logits, settings = logits + row.to(tl.int64) * COLUMNS, settings + row * _SETTINGS
    block = tl.program_id(0) * TILE + tl.arange(0, TILE)
    column = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(logits + column, column < COLUMNS, other=0.0)
    is_finite = tl.abs(values) < float("inf")
    values = tl.where(is_finite & (column < COLUMNS), values, -float("inf"))
    mask = tl.load(settings + _MASK)
    if mask >= 0:
        words = tl.load(masks + mask * MASK_WORDS + column // 32, column < COLUMNS, other=0)
        values = tl.where(((words >> (column % 32)) & 1) != 0, values, -float("inf"))
        barrier()  # a thread that read a refused token afterwards would take it for a fault
        tl.store(logits + column, values, column < COLUMNS)

    scores = _scores(values, _token(pages, column, COLUMNS, IS_DRAFT), settings)
    peak, best = tl.max(values, 1), tl.max(scores, 1)
    winner = tl.min(tl.where(is_finite, tl.where(scores == best[:, None], column, _NO_COLUMN), -1), 1)
    odds = _odds(values, peak[:, None], _float_at(settings + _TEMPERATURE))
    out, live = summaries + row * (_SUMMARIES * BLOCKS) + block, block < BLOCKS
    tl.store(out, peak, live)
    tl.store(out + BLOCKS, tl.sum(odds, 1), live)
    tl.store(out + 2 * BLOCKS, best, live)
    tl.store(out + 3 * BLOCKS, winner.to(tl.float32), live)
    if IS_DRAFT:
        tl.store(out + 4 * BLOCKS, tl.sum(tl.exp(scores - _or_zero(best)[:, None]), 1), live)


@triton.jit
def _list_blocks(listed: tl.tensor, peak_keys: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """List the blocks that have a token at or above a key, and return their number."""
    chosen = (peak_keys >= floor).to(tl.int32)
    barrier()
    tl.store(listed + tl.cumsum(chosen, 0) - 1, tl.arange(0, peak_keys.shape[0]), peak_keys >= floor)
    barrier()
    return tl.sum(chosen, 0)


@triton.jit
def _load_listed(
    logits: tl.tensor, listed: tl.tensor, start: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    place = (start + tl.arange(0, TILE))[:, None]
    column = tl.load(listed + place, place < count, other=0) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return tl.load(logits + column, (place < count) & (column < COLUMNS), other=-float("inf")), column


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _top_k(
    logits: tl.tensor,
    listed: tl.tensor,
    peak_keys: tl.tensor,
    peak: tl.tensor,
    top_k: tl.tensor,
    temperature: tl.tensor,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return a key that only the best `top_k` tokens and their ties reach, and the sum of those tokens' odds."""
    # A key that `top_k` blocks reach is a lower bound. It is good enough once they fit into one tile.
    low, high = tl.full((), _LEAST_KEY, tl.int32), key_of(peak) + 1
    above = tl.sum((peak_keys >= low).to(tl.int32), 0)
    while (above > tl.maximum(top_k, TILE)) & (low + 1 < high):
        middle = _middle(low, high)
        found = tl.sum((peak_keys >= middle).to(tl.int32), 0)
        above = tl.where(found >= top_k, found, above)
        low, high = tl.where(found >= top_k, middle, low), tl.where(found >= top_k, high, middle)

    count, high, above = _list_blocks(listed, peak_keys, low), key_of(peak) + 1, top_k + 1
    first, _ = _load_listed(logits, listed, 0, count, COLUMNS, TILE)  # as a rule the only tile, so it stays loaded
    while (above > top_k) & (low + 1 < high):
        middle = _middle(low, high)
        counts = (key_of(first) >= middle).to(tl.int32)
        start = tl.full((), TILE, tl.int32)
        while start < count:
            values, _ = _load_listed(logits, listed, start, count, COLUMNS, TILE)
            counts += (key_of(values) >= middle).to(tl.int32)
            start += TILE
        found = tl.sum(tl.sum(counts, 1), 0)
        above = tl.where(found >= top_k, found, above)
        low, high = tl.where(found >= top_k, middle, low), tl.where(found >= top_k, high, middle)

    odds = tl.where(key_of(first) >= low, _odds(first, peak, temperature), 0.0)
    start = tl.full((), TILE, tl.int32)
    while start < count:
        values, _ = _load_listed(logits, listed, start, count, COLUMNS, TILE)
        odds += tl.where(key_of(values) >= low, _odds(values, peak, temperature), 0.0)
        start += TILE
    return low, tl.sum(tl.sum(odds, 1), 0)


@triton.jit
def _best_above(
    logits: tl.tensor,
    settings: tl.tensor,
    pages: tl.tensor,
    listed: tl.tensor,
    peak_keys: tl.tensor,
    peak: tl.tensor,
    floor: tl.tensor,
    COLUMNS: tl.constexpr,
    IS_DRAFT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Of the tokens at or above a key, return the best score, its column, and the sum of the odds."""
    count, temperature = _list_blocks(listed, peak_keys, floor), _float_at(settings + _TEMPERATURE)
    best, winner, mass = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    start = tl.zeros((), tl.int32)
    while start < count:
        values, column = _load_listed(logits, listed, start, count, COLUMNS, TILE)
        values = tl.where(key_of(values) >= floor, values, -float("inf"))
        scores = _scores(values, _token(pages, column, COLUMNS, IS_DRAFT), settings)
        score = tl.max(tl.max(scores, 1), 0)
        winner = tl.where(score > best, tl.min(tl.min(tl.where(scores == score, column, _NO_COLUMN), 1), 0), winner)
        best = tl.maximum(best, score)
        mass += tl.sum(tl.sum(_odds(values, peak, temperature), 1), 0)
        start += TILE
    return best, winner, mass


@triton.jit
def _draw_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    pages: tl.tensor,
    summaries: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
    IS_DRAFT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Every filter keeps the tokens above some logit. So while the winner fails one, the next is sought above it."""
    row, block = tl.program_id(0), tl.arange(0, ALL_BLOCKS)
    logits, settings, listed = logits + row.to(tl.int64) * COLUMNS, settings + row * _SETTINGS, listed + row * BLOCKS
    summary, live = summaries + row * (_SUMMARIES * BLOCKS) + block, block < BLOCKS
    peaks, sums = tl.load(summary, live, other=-float("inf")), tl.load(summary + BLOCKS, live, other=0.0)
    bests = tl.load(summary + 2 * BLOCKS, live, other=-float("inf"))
    winners = tl.load(summary + 3 * BLOCKS, live, other=0.0).to(tl.int32)
    temperature, top_p = _float_at(settings + _TEMPERATURE), _float_at(settings + _TOP_P)
    top_k = tl.load(settings + _TOP_K)

    peak, peak_keys, best = tl.max(peaks, 0), key_of(peaks), tl.max(bests, 0)
    column = tl.min(tl.where((bests == best) | (winners < 0), winners, _NO_COLUMN), 0)
    fault = tl.where(column < 0, _NOT_FINITE, tl.where(peak > -float("inf"), 0, _NONE_ALLOWED))
    column, score = tl.maximum(column, 0), best
    key = key_of(tl.load(logits + column))
    # The best token passes every filter.
    if (fault == 0) & (key < key_of(peak)):
        floor = key_of(peak + temperature * _float_at(settings + _LOG_MIN_P))
        total = tl.sum(sums * _odds(peaks, peak, temperature), 0)
        if top_k > 0:
            least, total = _top_k(logits, listed, peak_keys, peak, top_k, temperature, COLUMNS, TILE)
            floor = tl.maximum(floor, least)
        is_open = (key < floor) | (top_p < 1)
        while is_open:
            next_score, next_column, mass = _best_above(
                logits, settings, pages, listed, peak_keys, peak, tl.maximum(floor, key + 1), COLUMNS, IS_DRAFT, TILE
            )
            is_out = (key < floor) | (mass >= top_p * total)
            column, score = tl.where(is_out, next_column, column), tl.where(is_out, next_score, score)
            key = key_of(tl.load(logits + column))
            is_open = is_out & (top_p < 1) & (key < key_of(peak))

    token, replacement = _token(pages, column, COLUMNS, IS_DRAFT), tl.load(settings + _REPLACEMENT)
    tl.store(out + 2 * row, tl.where(fault < 0, fault, tl.where(replacement >= 0, replacement, token)))
    confidence = tl.zeros((), tl.float32)
    if IS_DRAFT:
        rivals = tl.sum(tl.load(summary + 4 * BLOCKS, live, other=0.0) * tl.exp(bests - _or_zero(best)), 0)
        confidence = tl.where(fault < 0, 0.0, tl.exp(score - _or_zero(best)) / tl.maximum(rivals, 1.0))
    tl.store(out + 2 * row + 1, confidence.to(tl.int32, bitcast=True))


def sample(
    logits: torch.Tensor,
    settings: torch.Tensor,
    masks: torch.Tensor,
    out: torch.Tensor,
    pages: torch.Tensor | None = None,
) -> None:
    """Write each row's token to int32 `out`, [rows, 2]. Logits that a row's bitmask refuses are overwritten.

    A draft head's columns are the tokens of its `pages`. It also gets a confidence, as the bits of a float: the
    token's share in the softmax of the noisy logits, which is near 1 if no small error could have changed the choice.
    """
    note_call(sample, logits, settings, masks, out, pages)
    (rows, columns), device, is_draft = logits.shape, logits.device, pages is not None
    blocks, pages = ceil_div(columns, sampling.BLOCK), settings if pages is None else pages
    summaries = logits.new_empty(rows, sampling.SUMMARIES, blocks)
    listed = settings.new_empty(rows, blocks)
    tile = min(power_of_two(blocks), 256) if interpreted(device) else 8
    launch(
        _summarize_kernel, (ceil_div(blocks, tile), rows),
        logits, settings, masks, pages, summaries, columns, blocks, sampling.mask_words(columns), is_draft, tile,
        num_warps=warps_of(256, device),
    )  # fmt: skip
    launch(
        _draw_kernel, (rows,),
        logits, settings, pages, summaries, listed, out, columns, blocks, max(power_of_two(blocks), 2), is_draft, 32,
        num_warps=warps_of(512, device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["stride", "last"])
def _advance_chain_kernel(
    drawn: tl.tensor,
    runs: tl.tensor,
    table: tl.tensor,
    settings: tl.tensor,
    rows: tl.tensor,
    trail: tl.tensor,
    slots: tl.tensor,
    embeddings: tl.tensor,
    stride: tl.tensor,
    last: tl.tensor,
    ROW_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, place = tl.program_id(0), tl.arange(0, _TRAIL)
    drawn += 2 * tl.load(runs + index * _TRAIL)
    drafts = tl.load(runs + index * _TRAIL + 1 + place, place < _TRAIL - 1, other=-1)
    is_right = (drafts >= 0) & (tl.load(drawn + 2 * place, drafts >= 0, other=0) == drafts)
    accepted = tl.min(tl.where(is_right, _TRAIL, place), 0)
    token, entry = tl.load(drawn + 2 * accepted), table + index * stride + _TABLE_POSITION
    position = tl.minimum(tl.load(entry).to(tl.int32) + accepted + 1, last)
    barrier()  # every thread has read the old position
    tl.store(entry, position.to(tl.int64))
    tl.store(settings + index * _SETTINGS + _POSITION, position)
    kept = trail + 2 * (index * _TRAIL + position % _TRAIL)
    tl.store(kept, token)
    tl.store(kept + 1, tl.load(drawn + 2 * accepted + 1))

    slot = tl.load(slots + tl.maximum(token, 0) // _TOKEN_PAGE)
    source = tl.where(slot < 0, 0, slot * _TOKEN_PAGE + tl.maximum(token, 0) % _TOKEN_PAGE).to(tl.int64) * ROW_BYTES
    for first in tl.static_range(0, ROW_BYTES, BLOCK):
        byte = first + tl.arange(0, BLOCK)
        values = tl.load(embeddings + source + byte, byte < ROW_BYTES)
        tl.store(rows + index * ROW_BYTES + byte, values, byte < ROW_BYTES)


def advance_chain(drawn: torch.Tensor, runs: torch.Tensor, chain: Chain) -> None:
    """Make the token that follows each sequence's accepted drafts the draft head's next input.

    `drawn` is what `sample` has written. A row of int32 `runs`, [sequences, TRAIL], has a sequence's first row in that,
    and then its drafts, padded with UNSET. A token that has no slot gets another's embedding.
    """
    note_call(advance_chain, drawn, runs, chain)
    launch(
        _advance_chain_kernel, (len(runs),),
        drawn, runs, chain.table, chain.settings, chain.rows, chain.trail, chain.slots, chain.embeddings,
        chain.table.stride(0), chain.last, chain.rows.shape[1], 2048, num_warps=warps_of(256, drawn.device),
    )  # fmt: skip
