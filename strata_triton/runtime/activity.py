"""What an engine is doing, for the server's monitor. Any thread may look: nothing here waits for the device."""

from __future__ import annotations

from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import device as devices
from ..options import Filters
from .counters import Counters, Throughput
from .engine import Engine
from .experts.manager import ExpertManager
from .info import TIERS, Info, Tier


class Activity(NamedTuple):
    throughput: Throughput  # since the load, as the counters are
    counters: Counters
    kv_tokens: int  # of the running sequences
    kv_bytes: int
    kv_limit: int
    tiers: NDArray[np.uint8]  # [layers, experts], as indices into TIERS
    uses: NDArray[np.float64]  # likewise; only their proportions within a layer have a meaning


def info_of(engine: Engine, sampling: Filters) -> Info:
    plan = engine.plan
    tiers = {name: Tier(sum(counts), plan.needs.raw_bytes(counts)) for name, counts in plan.tier_counts.items()}
    names = str(engine.device), devices.describe(engine.device)
    return Info(*names, plan.context, plan.parallel, sampling, MappingProxyType(tiers), engine.drafters)


def activity_of(engine: Engine) -> Activity:
    experts, pager = engine.runner.experts, engine.scheduler.prefix_cache.pager
    tokens = sum(table.length for table in pager.running)
    kv = tokens, pager.used_bytes(), engine.plan.kv_limit
    tiers = _tiers(experts)
    uses = np.zeros(tiers.shape)
    if experts.cached:
        uses[:] = experts.cached.usage.uses
    elif experts.tally:
        uses[:] = experts.tally.counts().reshape(tiers.shape)
    layers = engine.plan.needs.model_layers  # without a draft head's
    return Activity(Throughput(**vars(engine.throughput)), engine.counters(), *kv, tiers[:layers], uses[:layers])


def _tiers(experts: ExpertManager) -> NDArray[np.uint8]:
    """Name each expert's fastest tier."""
    plan = experts.plan
    tiers = np.full(experts.placement.peer.shape, TIERS.index("vram" if plan.holds_experts else "ram"), np.uint8)
    if cached := experts.cached:
        tiers[:] = TIERS.index("file")
        tiers[cached.store.ram.held] = TIERS.index("ram")
        tiers[cached.store.on_helpers] = TIERS.index("helpers")
        tiers[cached.cache.last_held()] = TIERS.index("vram")
    tiers[experts.placement.peer] = TIERS.index("peer")
    return tiers
