"""Choose experts, sort the routes by expert and sum their results, all without a host read.

A route is a (token, slot) pair, numbered token * k + slot.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..activation import GATED_SHARED_EXPERT, Glu
from ..formats.intrinsics import await_inputs
from ..matrices import DECODE_ROWS
from ..router import PLAIN_ROUTER, Router
from ..scaled import Branch, CastRows, Results, WeightedRows
from ..tiles import ceil_div, interpreted, power_of_two, rows_per_program, warps_of
from .launching import launch, note_call
from .swiglu import activate_shared, room_for_hidden
from .top_k import choose

SHARING = tl.constexpr(8)  # the most routes that one program of a decode step takes
_SHARING_RUN = 256  # routes, among which they are looked for
_THREAD_COLUMNS = 32  # the most that a thread holds of the shared expert's activations


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    projected: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    hidden: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    logit_scale: tl.tensor,
    logit_bias: tl.tensor,
    choice_bias: tl.tensor,
    RANKS_LOGITS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_USED: tl.constexpr,
    gate_scale: tl.tensor,
    up_scale: tl.tensor,
    down_scale: tl.tensor,
    weight_scale: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    FIRST_LOGIT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INNER: tl.constexpr,
    HIDDEN_WIDTH: tl.constexpr,
    AS_FRAGMENTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """One program chooses a token's experts, and another beside it applies the shared expert's activation."""
    await_inputs(OVERLAP)
    if tl.program_id(1) == 0:
        choose(
            projected + FIRST_LOGIT, ids, routing_weights, tokens, logit_scale, logit_bias, choice_bias, RANKS_LOGITS,
            SIGMOID, NORMED, SCALE, GROUPS, GROUPS_USED, STRIDE, EXPERTS, TOP_K, TOKENS, BLOCK, MEMBERS, SLOTS,
        )  # fmt: skip
    elif INNER > 0:  # a test of its own, since Triton 3.3 compiles both branches of a mixed condition
        activate_shared(
            projected, hidden, scales, tokens, gate_scale, up_scale, down_scale, weight_scale, FORM, GATE_CAP, UP_CAP,
            STRIDE, INNER, HIDDEN_WIDTH, AS_FRAGMENTS, TOKENS, HIDDEN_BLOCK,
        )  # fmt: skip


def route(
    projected: torch.Tensor, experts: int, top_k: int, inner: int, hidden: CastRows | None, router: Router, glu: Glu
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choose among the experts whose logits are the last columns, and fill `hidden` from the first."""
    note_call(route, projected, experts, top_k, inner, hidden, router, glu)
    (tokens, columns), device, routing = projected.shape, projected.device, router.routing
    ids = torch.empty(tokens, top_k, dtype=torch.int32, device=device)
    routing_weights = torch.empty(tokens, top_k, dtype=torch.float32, device=device)
    values, scales = hidden[:2] if hidden else (None, None)
    as_fragments = hidden is not None and hidden.is_fragments
    together, width = rows_per_program(device), 1 if values is None else values.shape[1]
    members, threads = power_of_two(experts // routing.groups), max(power_of_two(width) // _THREAD_COLUMNS, 32)
    launch(
        _choose_kernel, (ceil_div(tokens, together), 2 if hidden else 1),
        projected, ids, routing_weights, values, scales, tokens, router.logit_scale, router.logit_bias,
        router.choice_bias, router.ranks_logits, routing.sigmoid, routing.normed, routing.scale, routing.groups,
        routing.groups_used, glu.gate_scale, glu.up_scale, glu.down_scale, glu.weight_scale, *glu.activation,
        projected.stride(0), columns - experts, experts, top_k, inner, width, as_fragments, together,
        members * power_of_two(routing.groups), members, power_of_two(width), power_of_two(top_k),
        num_warps=warps_of(min(threads, 512), device),
    )  # fmt: skip
    return ids, routing_weights


def choose_experts(
    logits: torch.Tensor, top_k: int, router: Router = PLAIN_ROUTER
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's `top_k` best experts, best first, and their routing weights."""
    return route(logits, logits.shape[1], top_k, 0, None, router, GATED_SHARED_EXPERT)


def route_with_shared(
    projected: torch.Tensor,
    experts: int,
    top_k: int,
    inner: int,
    exact: bool,
    chunk: int = 0,
    router: Router = PLAIN_ROUTER,
    glu: Glu = GATED_SHARED_EXPERT,
) -> tuple[torch.Tensor, torch.Tensor, CastRows]:
    """Return what `choose_experts` does, and the shared expert's activations."""
    is_decode = (chunk or len(projected)) <= DECODE_ROWS
    hidden = room_for_hidden(len(projected), inner, is_decode, exact, projected.device)
    return *route(projected, experts, top_k, inner, hidden, router, glu), hidden


class SharedRoutes(NamedTuple):
    """A decode step's routes. The first of those that share an expert lists them all, and the others list none."""

    ids: torch.Tensor
    members: torch.Tensor | None  # [routes, SHARING], ending in -1; without it, each route is by itself
    is_arriving: bool = False  # another stream fetches some of their experts, and down may start before it ends

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor, int]:
        return self.ids, self.ids if self.members is None else self.members, int(self.members is not None)


@triton.jit
def member_of(members: tl.tensor, is_shared: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Return the routes in these slots of the list of the route that is the program's second index."""
    own = tl.program_id(1)
    listed = tl.load(members + own * SHARING + slot, is_shared * SHARING > slot, other=-1)
    return tl.where(is_shared + slot == 0, own, listed)


@triton.jit(do_not_specialize=["routes", "most", "first"])
def _share_kernel(
    ids: tl.tensor,
    members: tl.tensor,
    missed: tl.tensor,
    first: tl.tensor,
    routes: tl.tensor,
    most: tl.tensor,
    ROUTES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """Routes share a list only within one run of BLOCK. Given the `missed` experts, those have a table of their own."""
    await_inputs(OVERLAP)
    own = (tl.program_id(0) * ROUTES + tl.arange(0, ROUTES))[:, None]
    other = (tl.program_id(0) * ROUTES // BLOCK * BLOCK + tl.arange(0, BLOCK))[None, :]
    expert = tl.load(ids + own, own < routes)
    is_alike = (tl.load(ids + other, other < routes) == expert) & (other < routes)
    leads = tl.sum((is_alike & (other < own)).to(tl.int32), 1)[:, None] % most == 0
    follows = is_alike & (other >= own) & leads & (own < routes)
    place, slot = tl.cumsum(follows.to(tl.int32), 1) - 1, tl.arange(0, SHARING)[None, :]
    row = own
    if missed is not None:
        found, start, end = tl.zeros((ROUTES, BLOCK), tl.int32), 0, tl.load(missed + 1).to(tl.int32)
        while start < end:
            index = start + tl.arange(0, BLOCK)[None, :]
            found |= ((tl.load(missed + 2 + index, index < end, other=-1) == first + expert) & (expert >= 0)).to(
                tl.int32
            )
            start += BLOCK
        is_missed = tl.max(found, 1)[:, None]
        row = own + is_missed * routes
        tl.store(members + (own + (1 - is_missed) * routes) * SHARING + slot, -1, own + 0 * slot < routes)
    tl.store(members + row * SHARING + place, other, follows & (place < most))
    count = tl.minimum(tl.max(place, 1)[:, None] + 1, most)
    tl.store(members + row * SHARING + slot, -1, (slot >= count) & (own < routes))


def list_members(ids: torch.Tensor, most: int, missed: torch.Tensor | None, first: int) -> torch.Tensor:
    """List the routes that share an expert, `most` at a time, as [tables, routes, SHARING].

    Given a copy list of `missed` experts, in which expert 0 is `first`, the hits have one table and those another.
    """
    note_call(list_members, ids, most, missed, first)
    members = ids.new_empty(1 if missed is None else 2, ids.numel(), SHARING.value)
    together = rows_per_program(ids.device)
    launch(
        _share_kernel, (ceil_div(ids.numel(), together),),
        ids, members, missed, first, ids.numel(), most, together, _SHARING_RUN,
    )  # fmt: skip
    return members


def list_members_reference(ids: torch.Tensor, most: int) -> torch.Tensor:
    members = torch.full((ids.numel(), SHARING.value), -1, dtype=torch.int32)
    for run in torch.arange(ids.numel()).split(_SHARING_RUN):
        for expert in ids.flatten()[run].unique():
            for routes in run[ids.flatten()[run] == expert].split(most):
                members[routes[0], : len(routes)] = routes
    return members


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


@triton.jit
def load_branch(
    values: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """Load the tokens' rows, or with TOP_K the weighted sums of their routes' rows. All kernels round these alike."""
    if TOP_K == 0:
        total = tl.load(values + token * WIDTH + column, column < WIDTH, other=0.0)
    else:
        total = tl.zeros((token + column).shape, tl.float32)
        for slot in tl.static_range(TOP_K):
            route = token * TOP_K + slot
            expert = tl.load(ids + route)
            weight = tl.where((expert >= 0) & (expert < EXPERTS), tl.load(routing_weights + route), float("nan"))
            if SPAN > 0:
                at = route * ((WIDTH + SPAN - 1) // SPAN) + column // SPAN
                weight *= tl.load(scales + at, column < WIDTH, other=0.0)
            row = tl.load(values + route * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
            total = tl.fma(tl.broadcast_to(weight, total.shape), row, total)
    return total


def branch_operands(branch: Branch) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, int, int]:
    """Return what `load_branch` needs of a branch in float32."""
    if isinstance(branch, WeightedRows):
        return branch.results.values, branch.ids, branch.routing_weights, branch.experts, branch.ids.shape[1]
    return branch, None, None, 0, 0


@triton.jit(do_not_specialize=["tokens", "adds"])
def _combine_kernel(
    results: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    adds: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    at, live = out + token * WIDTH + column, (token < tokens) & (column < WIDTH)
    known = tl.minimum(token, tokens - 1)
    total = load_branch(results, scales, ids, routing_weights, known, column, WIDTH, SPAN, EXPERTS, TOP_K)
    if adds != 0:
        total += tl.load(at, live)
    tl.store(at, total, live)


def combine(
    results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int, onto: torch.Tensor | None = None
) -> torch.Tensor:
    """Sum each token's routes in slot order, and add that `onto` its row. A token with an id out of range is NaN."""
    note_call(combine, results, ids, routing_weights, experts)
    (tokens, top_k), width = ids.shape, results.values.shape[1]
    out = torch.empty(tokens, width, dtype=torch.float32, device=ids.device) if onto is None else onto
    together, block = rows_per_program(ids.device), 1024 if results.span else 512
    launch(
        _combine_kernel, (ceil_div(tokens, together), ceil_div(width, block)),
        results.values, results.scales, ids, routing_weights, out, tokens, int(onto is not None),
        width, results.span, experts, top_k, together, block,
    )  # fmt: skip
    return out


def in_float32(branch: Branch) -> Branch:
    """Sum rows of float16 in a launch of their own, since a reader's binary for them would sum in another order."""
    return combine(*branch) if isinstance(branch, WeightedRows) and branch.results.span else branch


def branch_reference(branch: Branch) -> torch.Tensor:
    if isinstance(branch, WeightedRows):
        return combine_reference(branch.results.values, *branch[1:])
    return branch


def combine_reference(
    results: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int
) -> torch.Tensor:
    routing_weights = routing_weights.masked_fill((ids < 0) | (ids >= experts), torch.nan)
    return (results.unflatten(0, ids.shape) * routing_weights[:, :, None]).sum(1)
