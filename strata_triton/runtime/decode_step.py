"""A decode step of one size as a graph, with the buffer that carries its tokens in."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .. import device as devices
from ..kernels.matrices import STEP_ROWS
from ..kernels.slot_table import COLD, COUNTERS, MISSED, SHARE, WHOLE, Serving, Split
from ..models.base import CausalLM, Decoder
from ..models.batch import ForwardBatch, Mode
from ..models.cache import Cache
from ..models.inputs import InputReader, Tokens
from .experts.cached import CachedExperts
from .experts.manager import ExpertManager
from .experts.serving import ServingChooser
from .experts.tally import KeptRoutes
from .kv_cache import KVCache
from .micro_batches import split_step
from .prefill import prefill

Finish = Callable[[torch.Tensor, ForwardBatch], None]  # gets the final hidden states, and fills the results
_TRIAL_SPLIT = Split(WHOLE // 2, WHOLE)
_MOST_FOR_MISSES = 0.9  # of a step's time, whatever their estimated cost
_TIMINGS = 4  # of a step that misses nothing, after one that has fetched its experts


def decode(
    decoder: Decoder,
    batch: ForwardBatch,
    cache: Cache,
    finish: Finish,
    breaks: devices.GraphBreaks,
    copy_inputs: Callable[[], object] | None = None,
    is_split: bool = False,
) -> None:
    """Run a decode step's forward pass, through a model or a draft head."""
    if copy_inputs:
        copy_inputs()
    batch = replace(batch, breaks=breaks)
    if is_split:
        assert isinstance(decoder, CausalLM)
        finish(prefill(decoder, batch, cache, split_step(batch)), batch)
        return
    state = decoder.embed(batch, cache)
    for block in decoder.blocks:
        block.forward(state, batch, cache)
    hidden = decoder.norm(state, batch, cache)
    if isinstance(decoder, CausalLM) and decoder.draft_head:
        decoder.draft_head.follow(decoder.draft_head.features(state, hidden), batch, cache)
    finish(hidden, batch)


class SavedState:
    """A copy of those parts of a sequence's state that a step would change again if it were repeated."""

    def __init__(self, spans: Sequence[slice], device: torch.device) -> None:
        self._copies = [(span, torch.empty(span.stop - span.start, dtype=torch.uint8, device=device)) for span in spans]

    def save(self, state: torch.Tensor) -> None:
        for span, copy in self._copies:
            copy.copy_(state[span])

    def restore(self, state: torch.Tensor) -> None:
        for span, copy in self._copies:
            state[span].copy_(copy)


class StepBuffers(NamedTuple):
    """What the steps of all sizes share, since only one runs at a time."""

    finish: Finish
    results: torch.Tensor  # with a row for each token
    longest_run: int  # the most rows that one sequence may have
    saved_state: SavedState | None = None  # given this, a step of one sequence can be repeated


class DecodeStep:
    """Its kernels read their tokens and sequences from a buffer on the device, so one graph serves any of so many rows.

    With an expert cache it has a graph for each way of serving the misses, and each launch takes the fastest.
    The caller runs the graph itself: `upload`, `begin`, `graph.run()`, `end`, and at last `wait`.
    """

    def __init__(
        self,
        decoder: Decoder,
        reader: InputReader,
        cache: KVCache,
        experts: ExpertManager,
        buffers: StepBuffers,
        rows: int,
        is_split: bool = False,
    ) -> None:
        """If it `is_split`, its halves go through each block in turn, and so no sequence may have drafts."""
        self.is_split = is_split
        self._reader, self._experts, self._cache, self._device = reader, experts, cache, cache.device
        self._host_buffer = devices.host_buffer((reader.buffer_bytes(rows, True),), torch.uint8, self._device).zero_()
        self._host_inputs = reader.host_view(self._host_buffer, rows, is_step=True)
        self._is_single = rows <= buffers.longest_run and not is_split  # all its rows may be one sequence's
        reader.fill(self._host_inputs, self._trials()[0])  # the run before a capture must find addresses there
        self._buffer = self._host_buffer.to(self._device, copy=True)
        self.inputs, self._results = reader.view(self._buffer, rows, is_step=True), buffers.results[:rows]
        layers = decoder.moe_visits
        self.routes = rows * sum(layer.top_k for layer in layers)
        batch = experts.batch(Mode.DECODE, self.inputs, 0, experts.plan.context)
        self._kept_routes = None
        if experts.resident and isinstance(decoder, CausalLM):
            self._kept_routes = KeptRoutes(experts.plan.needs, batch.on_routes)
            batch = replace(batch, on_routes=self._kept_routes)
        self.graphs = {}
        # A copy inside the graph spares the host a call. But a draft head's graph makes its own next inputs.
        self._graph_copies = isinstance(decoder, CausalLM)
        self._copy_inputs = functools.partial(self._buffer.copy_, self._host_buffer, non_blocking=True)
        forward = functools.partial(
            decode, copy_inputs=self._copy_inputs if self._graph_copies else None, is_split=is_split
        )
        may_repeat = self._is_single and buffers.saved_state is not None
        # The CPU's buffers hold STEP_ROWS. A draft head's one layer gains less from it than the wait would cost.
        may_share = rows <= STEP_ROWS and isinstance(decoder, CausalLM) and not is_split  # and one layer at a time
        for serving in experts.servings(may_repeat, may_share):
            work = functools.partial(forward, decoder, replace(batch, serving=serving), cache.layers, buffers.finish)
            self.graphs[serving] = devices.PiecewiseGraph(work, self._device, "decoding")
        self._layers, self._saved_state = len(layers), buffers.saved_state
        self._state: torch.Tensor | None = None  # of the running step's sequence, if it has only one
        self.serving, self.stopwatch = next(iter(self.graphs)), devices.Stopwatch(self._device)
        self._read_results: devices.Work | None = None
        self.seconds = self.miss_seconds = 0.0  # of the last step, and the part of that which its misses took
        self.chooser: ServingChooser | None = None
        self._counters = devices.host_buffer((2, COUNTERS), torch.int64, self._device).zero_()  # before and after
        self._split = devices.host_buffer((len(Split()),), torch.int64, self._device)

    @property
    def graph(self) -> devices.PiecewiseGraph:
        """The graph that `begin` has chosen."""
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
        self.upload(self._trials()[0])
        self.begin(self._cache.states[0])
        self.graph.run()
        self.end()
        devices.synchronize(self._device)
        return time.perf_counter() - self.stopwatch.began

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
            self.upload(runs)
            self.begin(split=_TRIAL_SPLIT)
            run()
            self.end()
            devices.synchronize(self._device)
            results.append(self._results.cpu().numpy().tobytes())
        return results

    def upload(self, runs: Sequence[Tokens]) -> None:
        """Make these tokens the graph's inputs. The last ones must have reached the device."""
        self._reader.fill(self._host_inputs, runs)
        if not self._graph_copies:
            self._copy_inputs()

    def begin(self, state: torch.Tensor | None = None, split: Split | None = None) -> None:
        """Get ready for `graph.run()`. Given a single sequence's `state`, the step may be repeated.

        A trial, which comes before the chooser is made, gives the CPU's `split` itself.
        """
        self._state = state
        if cached := self._experts.cached:
            self._experts.catch_up()
            self._prepare(cached, split)
        self.stopwatch.start()

    def end(self, read_results: devices.Work | None = None) -> None:
        """Follow `graph.run()`. `read_results` queues the work that needs them, and does so again after a repeat."""
        self._experts.after_launch()
        if read_results:
            read_results()
        if cached := self._experts.cached:
            self._counters[1].copy_(cached.cache.table.counters, non_blocking=True)
        self.stopwatch.stop()
        self._read_results = read_results
        self._experts.counters.routes += self.routes
        if self._kept_routes and self._experts.tally:
            for ids in self._kept_routes.of_the_last_step(was_replayed=self.graph.pieces > 0):
                self._experts.tally.add(ids)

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
            self._saved_state.save(self._state)  # pages and rings need no copy, since a repeat writes the same rows

    @property
    def _may_repeat(self) -> bool:
        return self.serving is Serving.KERNELS and Serving.HOST in self.graphs

    def wait(self) -> None:
        """Wait for all that `end` has queued. A step that has left an expert out is repeated."""
        read_results, self._read_results = self._read_results, None
        self.seconds = self.stopwatch.wait()
        if not (cached := self._experts.cached):
            return
        before, after = self._counters.tolist()
        misses, was_cold = after[MISSED] - before[MISSED], after[COLD] > before[COLD]
        cached.note_step(misses)
        self._experts.count_misses(after[MISSED])
        each, cold_seconds = cached.rates.fetch, cached.decode.cold_seconds
        if self.chooser:
            self.chooser.note(self.serving, self.seconds - cold_seconds, misses, was_cold)
            each = self.chooser.miss_seconds(self.serving)
            if self.serving is Serving.SHARED and cached.decode.cpu and cached.rates.is_measured:
                self.chooser.note_cpu(cached.decode.cpu.seconds, cached.decode.cpu.experts)
        fetching = misses * each if cached.rates.is_measured else 0.0
        self.miss_seconds = min(fetching + cold_seconds, _MOST_FOR_MISSES * self.seconds)
        if was_cold and self._may_repeat:
            assert self._saved_state is not None and self._state is not None
            began = time.perf_counter()
            self._saved_state.restore(self._state)
            self.graphs[Serving.HOST].run()
            if read_results:
                read_results()
            cached.cache.table.counters.copy_(self._counters[1], non_blocking=True)  # the step counts once
            devices.synchronize(self._device)
            repeat = time.perf_counter() - began
            self.seconds, self.miss_seconds = self.seconds + repeat, self.miss_seconds + repeat
