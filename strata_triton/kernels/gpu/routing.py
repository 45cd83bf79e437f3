"""Choose experts, sort the routes by expert and sum their results, all without a host read.

A route is a (token, slot) pair, numbered token * k + slot.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..scaled import Results
from ..tiles import ceil_div, interpreted, power_of_two, rows_per_program, warps_of
from .launching import launch, note_call


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    TAKEN: tl.constexpr = -0x7FFFFFFF
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    slot = tl.arange(0, SLOTS)[None, :]
    values = tl.load(logits + token * STRIDE + expert, (token < tokens) & (expert < EXPERTS), other=0.0)
    # Integers in the floats' order, with -0 as 0.
    # NaN ranks first, so it reaches the routing weights and the ids stay valid.
    bits = tl.where(values == values, values + 0.0, float("inf")).to(tl.int32, bitcast=True)
    keys = tl.where(expert < EXPERTS, bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN)
    chosen = tl.zeros((TOKENS, SLOTS), tl.int32)
    best = tl.zeros((TOKENS, SLOTS), tl.int32)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys, 1)[:, None]
        winner = tl.min(tl.where(keys == key, expert, BLOCK), 1)[:, None]
        keys = tl.where(expert == winner, TAKEN, keys)
        chosen = tl.where(slot == rank, winner, chosen)
        best = tl.where(slot == rank, key, best)
    kept = tl.where(slot < TOP_K, (best ^ ((best >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True), -float("inf"))
    odds = tl.exp(kept - tl.max(kept, 1)[:, None])
    live = (token < tokens) & (slot < TOP_K)
    tl.store(ids + token * TOP_K + slot, chosen, live)
    tl.store(routing_weights + token * TOP_K + slot, odds / tl.sum(odds, 1)[:, None], live)


def choose_experts(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's `top_k` best experts, best first, and the softmax over them."""
    note_call(choose_experts, logits, top_k)
    tokens, experts = logits.shape
    ids = torch.empty(tokens, top_k, dtype=torch.int32, device=logits.device)
    routing_weights = torch.empty(tokens, top_k, dtype=torch.float32, device=logits.device)
    together = rows_per_program(logits.device)
    launch(
        _choose_kernel, (ceil_div(tokens, together),),
        logits, ids, routing_weights, tokens, logits.stride(0), experts, top_k,
        together, power_of_two(experts), power_of_two(top_k), num_warps=warps_of(32, logits.device),
    )  # fmt: skip
    return ids, routing_weights


def choose_experts_reference(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    best, ids = logits.sort(dim=1, descending=True, stable=True)
    return ids[:, :top_k].int(), best[:, :top_k].softmax(1)


class SortedRoutes(NamedTuple):
    order: torch.Tensor  # [routes]: the routes, by expert
    bounds: torch.Tensor  # [experts + 1]: where each expert's routes start in `order`
    spans: dict[int, torch.Tensor]  # by tile height, [tiles, 3]: a tile's expert, its start and the expert's end


@triton.jit
def _cut(spans: tl.tensor, height: tl.tensor, expert: tl.tensor, begin: tl.tensor, end: tl.tensor) -> None:
    """An expert's tiles start at slot begin // height + expert, which no other's reach."""
    slots = end // height - begin // height + 1
    start = 0
    while start < slots:
        tile = start + tl.arange(0, 256)
        span = spans + 3 * (begin // height + expert + tile)
        tl.store(span, expert, tile < slots)
        tl.store(span + 1, begin + tile * height, tile < slots)
        tl.store(span + 2, end, tile < slots)
        start += 256


@triton.jit(do_not_specialize=["routes", "first_height", "second_height"])
def _sort_kernel(
    ids: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    first_spans: tl.tensor,
    second_spans: tl.tensor,
    routes: tl.tensor,
    first_height: tl.tensor,
    second_height: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The kernel runs as one program per expert."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    counts = tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < routes:
        found = _load_ids(ids, start + lane, routes, EXPERTS)
        earlier += (found < expert).to(tl.int32)
        counts += (found == expert).to(tl.int32)
        start += BLOCK
    begin = tl.sum(earlier, 0)
    end = begin + tl.sum(counts, 0)

    place = begin + tl.cumsum(counts, 0) - counts  # each lane fills a run of its own
    start = 0
    while start < routes:
        mine = _load_ids(ids, start + lane, routes, EXPERTS) == expert
        tl.store(order + place, start + lane, mine)
        place += mine.to(tl.int32)
        start += BLOCK

    tl.store(bounds + expert + 1, end)
    if expert == 0:
        tl.store(bounds, 0)
    _cut(first_spans, first_height, expert, begin, end)
    if second_height != first_height:
        _cut(second_spans, second_height, expert, begin, end)


@triton.jit
def _load_ids(ids: tl.tensor, route: tl.tensor, routes: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    found = tl.minimum(tl.maximum(tl.load(ids + route, route < routes, other=0), 0), EXPERTS - 1)
    return tl.where(route < routes, found, EXPERTS)


def sort_routes(ids: torch.Tensor, experts: int, heights: tuple[int, int]) -> SortedRoutes:
    """Group the routes by expert, and cut them into tiles for each matmul. Spare tiles start at or past their end."""
    note_call(sort_routes, ids, experts, heights)
    routes, device = ids.numel(), ids.device
    order = torch.empty(routes, dtype=torch.int32, device=device)
    bounds = torch.empty(experts + 1, dtype=torch.int32, device=device)
    spans = {tall: torch.empty(routes // tall + experts, 3, dtype=torch.int32, device=device) for tall in set(heights)}
    launch(
        _sort_kernel, (experts,),
        ids, order, bounds, spans[heights[0]], spans[heights[1]], routes, *heights,
        experts, 256 if interpreted(device) else 2048, num_warps=warps_of(256, device),
    )  # fmt: skip
    return SortedRoutes(order, bounds, spans)


def sort_routes_reference(ids: torch.Tensor, experts: int) -> list[torch.Tensor]:
    """Each expert's routes. The kernel may order them differently within an expert."""
    return [(ids.flatten() == expert).nonzero().flatten() for expert in range(experts)]


@triton.jit(do_not_specialize=["tokens"])
def _combine_kernel(
    results: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    token = tl.minimum(tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tokens - 1)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for slot in tl.static_range(TOP_K):
        route = token * TOP_K + slot
        expert = tl.load(ids + route)
        weight = tl.where((expert >= 0) & (expert < EXPERTS), tl.load(routing_weights + route), float("nan"))
        if SPAN > 0:
            weight *= tl.load(scales + route * ((WIDTH + SPAN - 1) // SPAN) + column // SPAN, column < WIDTH, other=0.0)
        total += weight * tl.load(results + route * WIDTH + column, column < WIDTH, other=0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def combine(results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int) -> torch.Tensor:
    """Sum each token's routes in slot order. A token with an id out of range becomes NaN."""
    note_call(combine, results, ids, routing_weights, experts)
    (tokens, top_k), width = ids.shape, results.values.shape[1]
    out = torch.empty(tokens, width, dtype=torch.float32, device=ids.device)
    together, block = rows_per_program(ids.device), 1024 if results.span else 512
    launch(
        _combine_kernel, (ceil_div(tokens, together), ceil_div(width, block)),
        results.values, results.scales, ids, routing_weights, out, tokens,
        width, results.span, experts, top_k, together, block,
    )  # fmt: skip
    return out


def combine_reference(
    results: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int
) -> torch.Tensor:
    routing_weights = routing_weights.masked_fill((ids < 0) | (ids >= experts), torch.nan)
    return (results.unflatten(0, ids.shape) * routing_weights[:, :, None]).sum(1)
