"""Choose each peer's part of the experts, and whether it takes part in decode, in prompts, or in neither."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .peer_costs import Candidate, Costs, Parts

_STEPS = 48  # in which the experts are given away
_TOLERANCE = 1.05  # a larger part is taken if it is at most so much slower, since it spares the main side's memory


class Duty(NamedTuple):
    part: float  # of all the experts' bytes; with none, the peer is not used
    decodes: bool
    prefills: bool
    why: str = ""  # it is left out of either


def _fillings(peers: Sequence[Candidate], total: float, seconds: Callable[[Candidate, float], float]) -> list[Parts]:
    """Give away up to `total` in steps, each to the peer that would end first with it. Return all the stages."""
    stages: list[Parts] = [[0.0] * len(peers)]
    while (left := total - sum(parts := stages[-1])) > 1e-9:
        raised = [min(part + min(total / _STEPS, left), peer.room) for peer, part in zip(peers, parts, strict=True)]
        takers = [index for index, part in enumerate(parts) if raised[index] > part]
        if not takers:
            break
        best = min(takers, key=lambda index: seconds(peers[index], raised[index]))
        stages.append(_with(parts, best, raised[best]))
    return stages


def _with(parts: Parts, index: int, part: float) -> Parts:
    return [*parts[:index], part, *parts[index + 1 :]]


def _best_of(stages: Sequence[Parts], seconds: Callable[[Parts], float], cost: Callable[[Parts], float]) -> Parts:
    """Among the stages that take fewer `seconds` than the first, choose the last whose `cost` is about the least."""
    alone = seconds(stages[0])
    costs = [(stage, cost(stage)) for stage in stages if seconds(stage) < alone]
    least = min((value for _, value in costs), default=0)
    return next((stage for stage, value in reversed(costs) if value <= _TOLERANCE * least), stages[0])


def _slower(work: str, unit: str, peer: Candidate, without: float, with_it: float) -> str:
    link = f" ({peer.card.network})" if peer.sums else ""
    before, after = (f"{1e3 * seconds:,.{int(seconds < 0.1)}f}" for seconds in (without, with_it))
    effect = "slow" if with_it > without else "gain too little in"
    return f"it would {effect} {work}, from an estimated {before} ms to {after} for {unit}{link}"


def equal_duties(peers: Sequence[Candidate], total: float, may_prefill: bool) -> list[Duty]:
    """Divide `total` evenly, as far as each peer has room, whatever that costs."""
    return [Duty(part, True, may_prefill) for part in _fillings(peers, total, lambda _, part: part)[-1]]


def choose_duties(costs: Costs, total: float, may_prefill: bool) -> tuple[list[Duty], bool]:
    """Divide up to `total` among the peers. Also return whether they take all that they have room for."""
    stages = _fillings(costs.peers, total, costs.peer_token)
    decoding = _best_of(stages, costs.token, functools.partial(costs.turn, may_prefill=may_prefill))
    duties = [Duty(part, True, may_prefill) for part in decoding]
    for index, part in enumerate(decoding):
        if part and may_prefill:
            duties[index] = _in_prompts_if_faster(costs, duties, index)
    for index, part in enumerate(decoding):
        if not part:
            duties[index] = _out_of_decode(costs, duties, index, total, may_prefill)
    return duties, decoding is stages[-1]


def _in_chunks(duties: Sequence[Duty]) -> tuple[Parts, float]:
    """Return the peers' parts of a chunk, and the part of the experts that decode alone has peers for."""
    return [duty.part * duty.prefills for duty in duties], sum(duty.part for duty in duties if not duty.prefills)


def _in_prompts_if_faster(costs: Costs, duties: Sequence[Duty], index: int) -> Duty:
    (parts, left_out), duty = _in_chunks(duties), duties[index]
    without, with_it = costs.chunk(_with(parts, index, 0.0), left_out + duty.part), costs.chunk(parts, left_out)
    if with_it <= without:
        return duty
    return duty._replace(prefills=False, why=_slower("prompts", "a chunk", costs.peers[index], without, with_it))


def _out_of_decode(costs: Costs, duties: Sequence[Duty], index: int, total: float, may_prefill: bool) -> Duty:
    """Say why a peer has no part in decode, and give it one in prompts if they gain from that."""
    peer, left = costs.peers[index], max(total - sum(duty.part for duty in duties), 0)
    decoding = [duty.part * duty.decodes for duty in duties]
    tried = _with(decoding, index, min(max(left, total / len(duties)), peer.room))
    why = _slower("decode", "a token", peer, costs.token(decoding), costs.token(tried))
    if not may_prefill:
        return Duty(0.0, False, False, why)
    parts, left_out = _in_chunks(duties)
    stages = [_with(parts, index, part) for (part,) in _fillings([peer], left, costs.peer_chunk)]
    seconds = functools.partial(costs.chunk, left_out=left_out)
    part = _best_of(stages, seconds, seconds)[index]
    return Duty(part, False, True, why if part else f"{why}, and prompts would gain nothing")
