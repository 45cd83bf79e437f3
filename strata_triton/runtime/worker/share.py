"""A worker's experts, in its own tiers: all on its card, or in its RAM behind an expert cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ... import device as devices
from ...kernels import startup
from ...kernels.backend import kernels_for
from ...kernels.paths import PathRules
from ...kernels.scaled import Results
from ...kernels.slot_table import MISSED, Integers, Serving
from ...models.base import CausalLM
from ...models.batch import ForwardBatch, Mode, Routes
from ...models.layers.base import Backend
from ...models.layers.moe import MoE
from ...options import LoadOptions
from ..counters import Counters
from ..experts.cached import CachedExperts
from ..experts.peer.channel import ChannelError
from ..experts.peer.protocol import Terms
from ..experts.resident import HeldExperts
from ..experts.usage import Usage
from ..planner.cards import Card
from ..planner.needs import Needs
from ..planner.placement import Mask, Placement
from ..planner.plan import Plan
from ..planner.worker_plan import plan_share

_NO_INPUTS: Any = None  # a worker has no tokens, and no executor looks at them


class _Share:
    backend: Backend
    needs: Needs
    held: Mask

    def layers_to_compile(self) -> list[int]:
        """List a layer of each kind, if the device compiles kernels at their first use."""
        kinds = {self.needs.shapes[layer]: layer for layer in np.flatnonzero(self.held.any(1)).tolist()}
        return list(kinds.values()) if startup.compiles_late(self.backend.device) else []


class HeldShare(_Share):
    """The experts stay in the card's memory, or in the RAM of a worker that has only cores."""

    def __init__(self, backend: Backend, needs: Needs, held: Mask, layers: Sequence[MoE], prefill: int) -> None:
        self.backend, self.needs, self.held, self._layers, self._prefill = backend, needs, held, layers, prefill
        self.experts = HeldExperts(backend, needs, held, layers)

    def open(self, prepare_kernels: Callable[[], None], show: bool) -> None:
        prepare_kernels()
        self.experts.load(self._layers, "Loading experts", show)
        if self._prefill:  # one block for a chunk's buffers, or those of each new length would pile up
            devices.reserve(self.needs.peer_work_bytes(self._prefill, on_gpu=True), self.backend.device)

    def dry_run(self) -> None:
        self.experts.dry_run_load()

    def in_trials(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def before_step(self, layer: int) -> None:
        pass

    def before_chunk(self, layer: int) -> None:
        pass

    def step_sums(self, routes: Routes, breaks: devices.GraphBreaks) -> torch.Tensor:
        rows = self.experts.rows(routes.layer, 1, routes.x, routes.ids)
        return self.backend.kernels.combine(rows, routes.ids, routes.weights, self.needs.config.experts)

    def chunk_rows(self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, own: Integers) -> Results:
        return self.experts.rows(layer, chunk, x, ids)

    def close(self) -> None:
        devices.synchronize(self.backend.device)


class CachedShare(_Share):
    """The card has a cache, as a model's main card would. Its CPU computes nothing."""

    def __init__(
        self, backend: Backend, plan: Plan, held: Mask, layers: Sequence[MoE], ranking: Integers, options: LoadOptions
    ) -> None:
        self.backend, self.needs, self.held, self._plan, self._options = backend, plan.needs, held, plan, options
        placement, usage = Placement.of(plan, ranking, elsewhere=~held), Usage(plan.needs, ranking, None)
        self.cached = CachedExperts(backend, plan, layers, options, placement, usage, Counters(), None)
        self._serving, self._show, self._last_layer, self._misses = Serving.HOST, False, 0, 0

    def open(self, prepare_kernels: Callable[[], None], show: bool) -> None:
        self.cached.open(self._options, prepare_kernels, show)
        (self._serving,), self._show = self.cached.servings(may_repeat=False, may_share=False), show

    def dry_run(self) -> None:
        if self.cached.rebalancer:
            self.cached.rebalancer.write_back.graph.run()

    @contextlib.contextmanager
    def in_trials(self) -> Iterator[None]:
        with self.cached.in_trials():
            yield
            self.cached.end_prompt()
        self.cached.fill(self._show)
        self._misses = 0

    def before_step(self, layer: int) -> None:
        """Take the cache back from a prompt. Between two tokens, do what a decode step does for it."""
        cached, is_new_token, self._last_layer = self.cached, layer <= self._last_layer, layer
        if cached.prefill.ring:
            cached.end_prompt()
        if is_new_token:
            before, self._misses = self._misses, int(cached.cache.table.counters[MISSED])
            cached.note_step(self._misses - before)
            cached.upkeep()

    def before_chunk(self, layer: int) -> None:
        """A model skips the layers in which no token needs this worker, and what was sent ahead is then of no use."""
        if not self.cached.prefill.expects(layer):
            self.cached.end_prompt()
            self.cached.begin_prompt(self._plan.prefill, all_logits=False, chunks=1, end=0)
            self.cached.prefill.skip_to(layer)

    def step_sums(self, routes: Routes, breaks: devices.GraphBreaks) -> torch.Tensor:
        decode = self.cached.decode
        batch = ForwardBatch(Mode.DECODE, _NO_INPUTS, 0, 0, decode, serving=self._serving, breaks=breaks)
        return decode.submit(routes, batch).wait()

    def chunk_rows(self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, own: Integers) -> Results:
        return self.cached.prefill.rows(layer, chunk, x, ids, lambda: own)

    def close(self) -> None:
        self.cached.close()


Share = HeldShare | CachedShare


def check_ids(share: Share, ids: np.ndarray) -> None:
    """Check a message's ids before a kernel looks them up."""
    if ids.view(np.uint32).max() >= share.needs.config.experts:
        raise ChannelError("has been asked for an expert that the model lacks")


def made_up_ids(share: Share, layer: int, tokens: int) -> np.ndarray:
    """Route so many tokens for a trial, each to the same experts, the worker's own first."""
    chosen = np.argsort(~share.held[layer], kind="stable")[: share.needs.config.top_k]
    return np.tile(chosen.astype(np.int32), (tokens, 1))


def load_share(model: CausalLM, device: torch.device, options: LoadOptions, card: Card, terms: Terms) -> Share:
    """Plan for a share, and make what will hold it. The caller opens it."""
    options = replace(options, precision="exact" if terms.exact else "fast", cpu_share=0)
    backend = Backend(kernels_for(device), device, terms.exact, PathRules(options.prompt_path, options.gate_up_max))
    needs, layers = Needs.of(model, options, card.machine.repacked), model.moe_layers
    held = np.zeros((needs.layers, needs.config.experts), bool)
    held.flat[terms.experts] = True
    plan = plan_share(needs, options, card, held.sum(1).tolist(), terms.prefill, terms.rows)
    if plan is None:
        return HeldShare(backend, needs, held, layers, terms.prefill)
    return CachedShare(backend, plan, held, layers, terms.experts, options)
