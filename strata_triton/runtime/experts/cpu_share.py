"""Choose the share of each layer's misses that the CPU computes, from what an expert costs on the bus and the cores."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of
from ...kernels.slot_table import MOST_SAVED, WHOLE, Integers, Split
from ...models.layers.base import Backend
from ..planner.plan import Plan
from .decode import Splits
from .mover import StagingBuffer
from .store import RAM, ExpertStore

_BREAK_SECONDS = 120e-6  # that a layer of one token loses on an H100, to the graph breaks and the background copies
_LAYER_SECONDS = 100e-6  # that a layer of one token takes on an H100; slower cards leave the background more
_LEAST_ALLOWANCE = 1 / 8  # of an expert, that may be copied in the background during a layer
_TRIALS = 5
_FETCHED_BYTES = 32 << 20  # in one trial of the bus
_COMPUTED = 3  # experts in one trial of the CPU
_SETTLING = 0.1  # seconds; new threads are several times slower until the system has spread them over the cores
_STAND_IN_SECONDS = 100e-6  # for a fetch, where the CPU stands in for the card


def expected_misses(top_k: int, tokens: int, cached: float) -> float:
    """Estimate a layer's misses, if that fraction of the experts has slots. It is fitted to flash-next's hit rates."""
    return top_k * tokens**0.8 * 0.3 * (1 - cached) ** 2


def may_gain(fetch: float, misses: float, tokens: int) -> bool:
    """Return whether a CPU that took no time would repay the graph breaks. `fetch` is the seconds of one miss."""
    return misses * fetch > _BREAK_SECONDS * (1 + tokens) / 2


def best_share(fetch: float, compute: float, misses: float, tokens: int, breaks_anyway: bool) -> float:
    """Return the share at which the bus and the CPU end together, or 0 if that does not repay the graph breaks."""
    share = fetch / (fetch + compute)
    return share if breaks_anyway or may_gain(fetch * share, misses, tokens) else 0.0


def split_for(share: float, fetch: float, tokens: int) -> Split:
    """Turn a share into the kernels' form. The background copies get the bus for as long as a layer takes."""
    allowance = _LAYER_SECONDS * (3 + tokens) / 4 / fetch
    return Split(round(share * WHOLE), round(WHOLE * min(max(allowance, _LEAST_ALLOWANCE), MOST_SAVED)))


def _seconds_each(work: Callable[[Integers], object], experts: int, count: int, settling: float = 0.0) -> float:
    """Time `work` on groups of `count` experts. The first round is left out, since it brings in what the disk holds."""
    groups = [np.sort((trial * count + np.arange(count)) % experts) for trial in range(_TRIALS)]
    times, start = [], time.perf_counter() + settling
    while time.perf_counter() < start:
        work(groups[0])
    for group in groups * 2:
        began = time.perf_counter()
        work(group)
        times.append(time.perf_counter() - began)
    return statistics.median(times[_TRIALS:]) / count


def _fetch_seconds(backend: Backend, store: ExpertStore, staging: StagingBuffer, layer: int) -> float:
    """Time one of a layer's misses, in the way that a decode step would serve it."""
    device, shape, by_kernel = backend.device, store.needs.shapes[layer], store.fetched_by_kernel[layer]
    if device.type == "cpu":
        return _STAND_IN_SECONDS
    slot = torch.empty(shape.slot_bytes, dtype=torch.uint8, device=device)
    pointers = store.pinned.pointers[layer][store.tiers[layer] == RAM]

    def fetch(experts: Integers) -> None:
        slots = np.full(len(experts), address_of(slot))
        if by_kernel:
            copy_list = CopyList(*devices.send(CopyList.packed(pointers[experts], slots), device))
            backend.kernels.copy_experts(copy_list, min(shape.raw_bytes, shape.slot_bytes), True)
        else:
            staging.deliver(layer, experts, slots)
        devices.synchronize(device)

    experts = len(pointers) if by_kernel else store.needs.config.experts
    count = max(_FETCHED_BYTES // shape.raw_bytes, 1) if by_kernel else _COMPUTED
    return _seconds_each(fetch, experts, min(count, experts))


def choose_splits(
    backend: Backend,
    plan: Plan,
    store: ExpertStore,
    staging: StagingBuffer,
    share: float | str,
    compute: Callable[[int, Integers], None],
) -> Splits:
    """A `share` of "auto" is measured. `compute` runs a layer's experts on the CPU, and is called only if needed."""
    config, splits, lengths = plan.needs.config, Splits(), range(1, plan.spec + 1)
    cached = min(sum(pool.slots for pool in plan.pools) / max(sum(plan.main_experts), 1), 1)
    misses = {tokens: expected_misses(config.top_k, tokens, cached) for tokens in lengths}
    samples = {by_kernel: layer for layer, by_kernel in enumerate(store.fetched_by_kernel)}  # a layer of each kind
    for by_kernel, layer in samples.items():
        fetch = _fetch_seconds(backend, store, staging, layer)
        shares = dict.fromkeys(lengths, 0.0 if isinstance(share, str) else share)
        if share == "auto" and (not by_kernel or any(may_gain(fetch, misses[n], n) for n in lengths)):
            compute(layer, np.zeros(1, np.int64))  # the first call starts the threads
            count = min(_COMPUTED, config.top_k)
            seconds = _seconds_each(functools.partial(compute, layer), config.experts, count, _SETTLING)
            shares = {n: best_share(fetch, seconds, misses[n], n, not by_kernel) for n in lengths}
        splits |= {(by_kernel, tokens): split_for(part, fetch, tokens) for tokens, part in shares.items()}
    return {key: split for key, split in splits.items() if split.share}
