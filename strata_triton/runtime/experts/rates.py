"""Measure, at the load, what an expert costs on the bus and on the cores."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.slot_table import Integers
from ...models.layers.base import Backend
from .mover import Mover
from .store import ExpertStore

_TRIALS = 5
_SETTLING = 0.1  # seconds; new threads are several times slower until the system has spread them over the cores


class Rates(NamedTuple):
    """Seconds for an expert of the mean size. The defaults stand in where the CPU is the card, and has no bus."""

    fetch: float = 1.0
    compute: float = 1.0  # for one token of a decode step
    is_measured: bool = False


def seconds_each(work: Callable[[Integers], object], experts: Integers, count: int, settle: bool = False) -> float:
    """Time `work` on groups of `count` experts, each time on others, so that none is in the processor's cache."""
    count = min(count, len(experts))
    groups = [np.sort(experts.take(trial * count + np.arange(count), mode="wrap")) for trial in range(1 + _TRIALS)]
    work(groups[0])
    times, start = [], time.perf_counter() + _SETTLING * settle
    while time.perf_counter() < start:
        work(groups[0])
    for group in groups[1:]:
        began = time.perf_counter()
        work(group)
        times.append(time.perf_counter() - began)
    return statistics.median(times) / count


def sample_layer(store: ExpertStore) -> tuple[int, Integers, float]:
    """Pick the layer that has the most experts in RAM. Return it, those experts, and the mean size over theirs."""
    held, sizes = store.ram.held, [shape.raw_bytes for shape in store.needs.shapes]
    layer = int(held.sum(1).argmax())
    return layer, np.flatnonzero(held[layer]), statistics.mean(sizes) / sizes[layer]


def fetch_seconds(backend: Backend, store: ExpertStore, mover: Mover) -> float:
    """Time the way of an expert from RAM to the card."""
    layer, experts, scale = sample_layer(store)
    size = store.needs.shapes[layer].raw_bytes
    out = torch.empty(store.needs.read_buffer_bytes // size, size, dtype=torch.uint8, device=backend.device)

    def fetch(group: Integers) -> None:
        if finish := mover.send(layer, group, out, np.arange(len(group)), store.kernels_read_ram):
            finish()
        devices.synchronize(backend.device)

    return scale * seconds_each(fetch, experts, len(out))
