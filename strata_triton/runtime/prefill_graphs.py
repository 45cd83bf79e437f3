"""Short prefill chunks as padded graphs. Launched one by one, their kernels take the host longer than the card."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .. import device as devices
from ..kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from ..models.base import CausalLM
from ..models.batch import ForwardBatch, Mode, Operation
from ..models.cache import Cache
from ..models.inputs import InputReader, Tokens
from .experts.manager import ExpertManager
from .kv_cache import KVCache
from .prefill import prefill

LENGTHS = (32, 64, 128, 256, 384, LONGEST_GRAPH)
_TRIAL_TOKENS = DECODE_ROWS + 1  # few rows of a trial count as real, since their experts may come from the disk


class _Padding:
    """Carries rows across the graph breaks, in buffers that all layers and lengths share."""

    def __init__(self, longest: int, device: torch.device) -> None:
        self._longest, self._device = longest, device
        self._buffers: dict[tuple[str, int, torch.dtype], torch.Tensor] = {}
        self._batch: ForwardBatch | None = None  # the real one, during a run

    def buffer(self, role: str, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if (key := (role, columns, dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros(self._longest, columns, dtype=dtype, device=self._device)
        return self._buffers[key]

    def begin_run(self, batch: ForwardBatch) -> None:
        self._batch = batch
        for (role, _, _), buffer in self._buffers.items():
            if role == "results":
                buffer.zero_()  # equal rows share their experts, so the padding costs little

    def unpadded(self, tokens: int, breaks: devices.GraphBreaks, operation: Operation, columns: int) -> Operation:
        """Implement `ForwardBatch.unpadded` for a graph of so many tokens."""

        def as_graph_break(*arguments: Any) -> torch.Tensor:
            kept = list(arguments)
            for index, value in enumerate(arguments):
                if isinstance(value, torch.Tensor):
                    kept[index] = self.buffer(f"argument {index}", value.shape[1], value.dtype)[:tokens].copy_(value)
                elif isinstance(value, ForwardBatch):
                    kept[index] = ForwardBatch  # it stands for the real batch
            results = self.buffer("results", columns)[:tokens]
            breaks.on_host(self._run_on_real_rows)(operation, kept, results)
            return results

        return as_graph_break

    def _run_on_real_rows(self, operation: Operation, kept: Sequence[Any], results: torch.Tensor) -> None:
        assert self._batch
        tokens = self._batch.end - self._batch.first
        arguments = [value[:tokens] if isinstance(value, torch.Tensor) else value for value in kept]
        results[:tokens] = operation(*[self._batch if value is ForwardBatch else value for value in arguments])


class _SkippedBreaks(devices.GraphBreaks):
    """Leaves out the graph breaks, for a pass that only allocates the padding's buffers."""

    def on_host(self, function: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: None


def _padded_prefill(
    model: CausalLM, batch: ForwardBatch, cache: Cache, padding: _Padding, breaks: devices.GraphBreaks
) -> None:
    tokens = batch.inputs.tokens
    hidden = prefill(model, replace(batch, padding=functools.partial(padding.unpadded, tokens, breaks)), cache)
    padding.buffer("hidden", hidden.shape[1])[:tokens] = hidden


class PrefillGraphs:
    """The work that treats each token by itself is replayed, on a chunk that is padded to one of a few lengths.

    Whatever looks at other tokens runs in the graph breaks, on the real rows, so padding never reaches the cache.
    """

    def __init__(self, model: CausalLM, reader: InputReader, cache: KVCache, experts: ExpertManager) -> None:
        self._model, self._reader, self._cache, self._experts = model, reader, cache, experts
        self.graphs: dict[int, devices.PiecewiseGraph] = {}  # by length

    def capture(self, lengths: Sequence[int], device: torch.device) -> None:
        """Capture and check a graph for each length. If one fails, none is kept."""
        if not (lengths and devices.has_graphs(device)):
            return
        self._padding, longest = _Padding(max(lengths), device), None
        self.buffer = torch.zeros(self._reader.buffer_bytes(max(lengths)), dtype=torch.uint8, device=device)
        for tokens in sorted(lengths, reverse=True):  # so that the others fit into the first one's memory
            batch = self._experts.batch(Mode.PREFILL, self._reader.view(self.buffer, tokens), 0, tokens, padded=True)
            work = functools.partial(_padded_prefill, self._model, batch, self._cache.layers, self._padding)
            if longest is None:  # allocate the padding's buffers now, or the graph's own could overlap them
                work(_SkippedBreaks())
            self.graphs[tokens] = graph = devices.PiecewiseGraph(work, device, "the prefill of short prompts")
            if not graph.capture(functools.partial(self._trial, tokens), warm_up=False, memory_of=longest):
                self.graphs.clear()
                del self._padding
                return
            longest = longest or graph

    def _trial(self, tokens: int, run: devices.Work) -> bytes:
        """Return all rows' hidden states. The padding has tokens too, so that every row of the graph is checked."""
        host = devices.host_buffer(self.buffer.shape, torch.uint8, self.buffer.device).zero_()
        ids = self._reader.sample_ids(tokens)
        ids[:_TRIAL_TOKENS] = self._reader.sample_ids(_TRIAL_TOKENS)  # the cache keeps their experts for all trials
        prompt = Tokens(ids, 0, tokens, self._cache.trial_addresses())
        self._reader.fill(self._reader.host_view(host, tokens), [prompt])
        inputs = self._reader.view(self.buffer.copy_(host), tokens)
        self._experts.prepare_chunk(Mode.PREFILL, tokens, all_logits=False)
        self._padding.begin_run(self._experts.batch(Mode.PREFILL, inputs, 0, _TRIAL_TOKENS))
        hidden = self.hidden(tokens).zero_()
        run()
        return hidden.cpu().numpy().tobytes()

    def padded_length(self, tokens: int) -> int | None:
        """Return the length of the graph that would run a chunk of so many tokens."""
        return min((length for length in self.graphs if DECODE_ROWS < tokens <= length), default=None)

    def graph_for(self, batch: ForwardBatch) -> devices.PiecewiseGraph:
        """Get ready to replay a batch whose padded inputs are in `buffer`."""
        self._padding.begin_run(batch)
        return self.graphs[batch.inputs.tokens]

    def hidden(self, tokens: int) -> torch.Tensor:
        """Return the first rows of the last run's final hidden states, which the next run overwrites."""
        return self._padding.buffer("hidden", self._model.config.width)[:tokens]
