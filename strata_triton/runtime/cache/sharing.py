"""Decide the CPU's share of each window's misses, and set up what it needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of
from ...kernels.slot_table import Integers, Split
from ...models.layers import Target
from ..plan import Plan
from . import balance
from .ring import Ring

if TYPE_CHECKING:
    from ..stepped import SteppedWindow

Splits = dict[tuple[bool, int], Split]  # by whether kernels fetch a layer's misses, and the window's tokens

_FETCHED_BYTES = 32 << 20  # in one trial of the bus
_COMPUTED = 3  # experts in one trial of the CPU
_SETTLING = 0.1  # seconds; new threads are several times slower until the system has spread them over the cores
_STAND_IN_SECONDS = 100e-6  # for a fetch, where the CPU stands in for the card


def _fetch_seconds(target: Target, plan: Plan, layer: int, host_pointers: Integers | None, ring: Ring) -> float:
    """By kernels from the `host_pointers`, or else through the ring."""
    device, shape, config = target.device, plan.needs.shapes[layer], plan.needs.config
    if device.type == "cpu":
        return _STAND_IN_SECONDS
    slot = torch.empty(shape.slot_bytes, dtype=torch.uint8, device=device)

    def fetch(experts: Integers) -> None:
        targets = np.full(len(experts), address_of(slot))
        if host_pointers is None:
            ring.deliver(layer, experts, targets)
        else:
            copy_list = CopyList(*devices.send(CopyList.packed(host_pointers[experts], targets), device))
            target.backend.copy_experts(copy_list, min(shape.raw_bytes, shape.slot_bytes), True)
        devices.synchronize(device)

    host_pointers = None if host_pointers is None else host_pointers[host_pointers != 0]  # the peer's have none
    count = _COMPUTED if host_pointers is None else max(_FETCHED_BYTES // shape.raw_bytes, 1)
    experts = config.experts if host_pointers is None else len(host_pointers)
    return balance.seconds_each(fetch, experts, min(count, experts))


def share_out(
    target: Target, plan: Plan, share: float | None, host_pointers: Integers, on_device: Sequence[bool], ring: Ring,
    stepped: Callable[[], SteppedWindow],
) -> Splits:  # fmt: skip
    """A `share` of None is measured. `stepped` is not called unless the CPU may get one."""
    config, splits, lengths = plan.needs.config, Splits(), range(1, plan.spec + 1)
    cached = sum(pool.slots for pool in plan.pools) / max(sum(plan.own_experts), 1)
    misses = {tokens: balance.expected_misses(config.top_k, tokens, min(cached, 1)) for tokens in lengths}
    for by_kernel, layer in {own: layer for layer, own in enumerate(on_device)}.items():
        fetch = _fetch_seconds(target, plan, layer, host_pointers[layer] if by_kernel else None, ring)
        shares = dict.fromkeys(lengths, share or 0.0)
        if share is None and (not by_kernel or any(balance.may_gain(fetch, misses[n], n) for n in lengths)):
            window, count = stepped(), min(_COMPUTED, config.top_k)
            compute = balance.seconds_each(functools.partial(window.compute, layer), config.experts, count, _SETTLING)
            shares = {n: balance.best_share(fetch, compute, misses[n], n, not by_kernel) for n in lengths}
        splits |= {(by_kernel, tokens): balance.split_for(own, fetch, tokens) for tokens, own in shares.items()}
    return {key: split for key, split in splits.items() if split.share}
