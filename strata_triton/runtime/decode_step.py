"""A decode step of one size as a graph, with the buffers that carry its tokens in and its results out."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..kernels.slot_table import COLD, COUNTERS, MISSED, SHARE, WHOLE, Serving, Split
from ..models.base import CausalLM, Decoder
from ..models.batch import ForwardBatch, Mode
from ..models.cache import Cache
from ..models.inputs import InputReader, Tokens
from ..models.layers.moe import MoE
from .experts.cached import CachedExperts
from .experts.manager import ExpertManager
from .experts.serving import ServingChooser
from .kv_cache import KVCache

Reduce = Callable[[torch.Tensor, torch.Tensor], None]  # gets the logits, and fills the rows that go to the host
_TRIAL_SPLIT = Split(WHOLE // 2, WHOLE)
_TIMINGS = 4  # of a step that misses nothing, after one that has fetched its experts


def decode(
    decoder: Decoder, batch: ForwardBatch, cache: Cache, reduce: Reduce, out: torch.Tensor, breaks: devices.GraphBreaks
) -> None:
    """Run a decode step's forward pass, through a model or a draft head."""
    batch = replace(batch, breaks=breaks)
    state = decoder.embed(batch, cache)
    for block in decoder.blocks:
        block.forward(state, batch, cache)
    hidden = decoder.norm(state, batch, cache)
    if isinstance(decoder, CausalLM) and decoder.draft_head:
        decoder.draft_head.follow(decoder.draft_head.features(state, hidden), batch, cache)
    reduce(decoder.head(hidden, batch.chunk), out)


class StepBuffers(NamedTuple):
    """What the steps of all sizes share, since only one runs at a time."""

    results: torch.Tensor  # with a row for each token
    host_results: torch.Tensor
    reduce: Reduce
    saved_state: torch.Tensor | None  # given this, a step of one sequence can be repeated

    @classmethod
    def of(
        cls, shape: tuple[int, int], reduce: Reduce, device: torch.device, state_bytes: int | None = None
    ) -> StepBuffers:
        results = torch.empty(shape, dtype=torch.float32, device=device)
        saved_state = None if state_bytes is None else torch.empty(state_bytes, dtype=torch.uint8, device=device)
        return cls(results, devices.host_buffer(shape, torch.float32, device), reduce, saved_state)


class DecodeStep:
    """Its kernels read their tokens and sequences from a buffer on the device, so one graph serves any of so many rows.

    With an expert cache it has a graph for each way of serving the misses, and each launch takes the fastest.
    """

    def __init__(
        self,
        decoder: Decoder,
        reader: InputReader,
        cache: KVCache,
        experts: ExpertManager,
        buffers: StepBuffers,
        rows: int,
    ) -> None:
        self._reader, self._experts, self._cache, self._device = reader, experts, cache, cache.device
        self._host_buffer = devices.host_buffer((reader.buffer_bytes(rows, True),), torch.uint8, self._device).zero_()
        self._host_inputs = reader.view(self._host_buffer, rows, is_step=True)
        self._is_single = rows <= experts.plan.spec  # all its rows may be one sequence's
        reader.fill(self._host_inputs, self._trials()[0])  # the run before a capture must find addresses there
        self._buffer = self._host_buffer.to(self._device, copy=True)
        self._results, self._host_results, reduce = buffers.results[:rows], buffers.host_results[:rows], buffers.reduce
        layers = [layer for block in decoder.blocks for layer in block.walk() if isinstance(layer, MoE)]
        self._routes = rows * sum(layer.top_k for layer in layers)
        batch = experts.batch(Mode.DECODE, reader.view(self._buffer, rows, is_step=True), 0, experts.plan.context)
        self.graphs = {}
        for serving in experts.servings(may_repeat=self._is_single and buffers.saved_state is not None):
            work = functools.partial(
                decode, decoder, replace(batch, serving=serving), cache.layers, reduce, self._results
            )
            self.graphs[serving] = devices.PiecewiseGraph(work, self._device, "decoding")
        self._layers, self._saved_state = len(layers), buffers.saved_state
        self._state: torch.Tensor | None = None  # of the running step's sequence, if it has only one
        self.serving, self._began = next(iter(self.graphs)), 0.0
        self.chooser: ServingChooser | None = None
        self._counters = devices.host_buffer((2, COUNTERS), torch.int64, self._device).zero_()  # before and after
        self._split = devices.host_buffer((len(Split()),), torch.int64, self._device)

    @property
    def graph(self) -> devices.PiecewiseGraph:
        """The graph that `launching` has chosen."""
        return self.graphs[self.serving]

    def capture(self, first: devices.PiecewiseGraph | None = None) -> devices.PiecewiseGraph | None:
        """Capture the graphs, and time them. They share the memory of the `first` graph, which is returned."""
        cached, seconds = self._experts.cached, {}
        for serving, graph in self.graphs.items():
            self.serving = serving
            if graph.capture(self._trial, quiesce=self._experts.catch_up, memory_of=first):
                first = first or graph
        if cached and (len(self.graphs) > 1 or Serving.SHARED in self.graphs):
            for serving in sorted(self.graphs, key=lambda serving: serving is not Serving.HOST):  # it fetches them all
                self.serving, seconds[serving] = serving, 1.0
                if len(self.graphs) > 1 or cached.rates.is_measured:
                    seconds[serving] = min(self._seconds_of_a_step() for _ in range(1 + _TIMINGS))
            self.chooser = ServingChooser(dict(sorted(seconds.items())), self._layers, cached.rates, cached.share)
        return first

    def _seconds_of_a_step(self) -> float:
        with self.launching(self._trials()[0], self._cache.states[0]):
            self.graph.run()
        devices.synchronize(self._device)
        return time.perf_counter() - self._began

    def _trials(self) -> list[list[Tokens]]:
        """Make up the runs of two steps. Only one state is there, so several sequences must be alike, at position 0."""
        rows, addresses = self._host_inputs.tokens, self._cache.trial_addresses()
        if not self._is_single:
            return [[Tokens(token, 0, 1, addresses)] * rows for token in self._reader.sample_ids(2)[:, None]]
        ids = self._reader.sample_ids(min(self._experts.plan.context, rows + 1))
        return [[Tokens(ids, start, start + rows, addresses)] for start in range(len(ids) - rows + 1)]

    def _trial(self, run: devices.Work) -> list[bytes]:
        """Return the results of two steps, so that at least one has other inputs than those that were captured."""
        self._experts.empty_cache()  # so each trial must fill it by itself, and leaves the CPU the same experts
        results = []
        for runs in self._trials():
            with self.launching(runs, split=_TRIAL_SPLIT):
                run()
            devices.synchronize(self._device)
            results.append(self._host_results.numpy().tobytes())
        return results

    @contextlib.contextmanager
    def launching(
        self, runs: Sequence[Tokens], state: torch.Tensor | None = None, split: Split | None = None
    ) -> Iterator[None]:
        """Surround `graph.run()`, which then takes these tokens. Given a single sequence's `state`, it may be repeated.

        A trial, which comes before the chooser is made, gives the CPU's `split` itself.
        """
        self._state = state
        self._reader.fill(self._host_inputs, runs)
        self._buffer.copy_(self._host_buffer, non_blocking=True)
        self._experts.catch_up()
        if cached := self._experts.cached:
            self._prepare(cached, split)
        self._began = time.perf_counter()
        yield
        self._host_results.copy_(self._results, non_blocking=True)
        if cached:
            self._counters[1].copy_(cached.cache.table.counters, non_blocking=True)
        self._experts.after_launch()
        self._experts.counters.routes += self._routes

    def _prepare(self, cached: CachedExperts, split: Split | None) -> None:
        """Choose a graph, and give it what it needs."""
        cached.upkeep()
        counters, cached.decode.cold_seconds = cached.cache.table.counters, 0.0
        self._counters[0].copy_(counters, non_blocking=True)
        if self.chooser:
            self.serving = self.chooser.choose(
                Serving.KERNELS if self._state is None and Serving.HOST in self.graphs else None
            )
        if self.serving is Serving.SHARED:
            assert cached.decode.cpu
            cached.decode.cpu.wake()
            self._split.numpy()[:] = self.chooser.split if self.chooser else split or Split()
            counters[SHARE:].copy_(self._split, non_blocking=True)
        elif self._may_repeat and self._state is not None:
            assert self._saved_state is not None
            self._saved_state.copy_(self._state)  # the KV cache needs no copy, since a repeat writes the same rows

    @property
    def _may_repeat(self) -> bool:
        return self.serving is Serving.KERNELS and Serving.HOST in self.graphs

    def wait(self) -> NDArray[np.float32]:
        """Return the results, which the next launch overwrites. A step that has left an expert out is repeated."""
        devices.synchronize(self._device)
        if cached := self._experts.cached:
            seconds = time.perf_counter() - self._began - cached.decode.cold_seconds
            before, after = self._counters.tolist()
            misses, was_cold = after[MISSED] - before[MISSED], after[COLD] > before[COLD]
            cached.note_step(misses)
            self._experts.count_misses(after[MISSED])
            if self.chooser:
                self.chooser.note(self.serving, seconds, misses, was_cold)
                if self.serving is Serving.SHARED and cached.decode.cpu and cached.rates.is_measured:
                    self.chooser.note_cpu(cached.decode.cpu.seconds, cached.decode.cpu.experts)
            if was_cold and self._may_repeat:
                assert self._saved_state is not None and self._state is not None
                self._state.copy_(self._saved_state)
                self.graphs[Serving.HOST].run()
                self._host_results.copy_(self._results, non_blocking=True)
                cached.cache.table.counters.copy_(self._counters[1], non_blocking=True)  # the step counts once
                devices.synchronize(self._device)
        return self._host_results.numpy()
