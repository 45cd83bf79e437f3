"""A decode step of one length as a graph, with the buffers that carry its tokens in and its results out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..models.base import CausalLM, Decoder
from ..models.batch import ForwardBatch, Mode
from ..models.cache import Cache
from ..models.inputs import InputReader
from ..models.layers.base import Ids
from ..models.layers.moe import MoE
from ..support.copying import wait_for
from .experts.manager import ExpertManager
from .kv_cache import KVCache

Reduce = Callable[[torch.Tensor, torch.Tensor], None]  # gets the logits, and fills the rows that go to the host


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
    reduce(decoder.head(hidden), out)


class DecodeStep:
    """Its kernels read their tokens and position from a buffer on the device, so one graph serves every position."""

    def __init__(
        self,
        decoder: Decoder,
        reader: InputReader,
        cache: KVCache,
        experts: ExpertManager,
        shape: tuple[int, int],
        reduce: Reduce,
    ) -> None:
        """`shape` is that of the results, which have a row for each token."""
        self._reader, self._experts, self._context, self._device = reader, experts, cache.context, cache.state.device
        self._host_buffer = devices.host_buffer((reader.buffer_bytes(shape[0]),), torch.uint8, self._device).zero_()
        self._host_inputs = reader.view(self._host_buffer, shape[0])
        self._buffer = self._host_buffer.to(self._device, copy=True)
        self._results = torch.empty(shape, dtype=torch.float32, device=self._device)
        self._host_results = devices.host_buffer(shape, torch.float32, self._device)
        layers = [layer for block in decoder.blocks for layer in block.walk() if isinstance(layer, MoE)]
        self._routes = shape[0] * sum(layer.top_k for layer in layers)
        batch = experts.batch(Mode.DECODE, reader.view(self._buffer, shape[0]), 0, cache.context)
        work = functools.partial(decode, decoder, batch, cache.layers, reduce, self._results)
        self.graph = devices.PiecewiseGraph(work, self._device, "decoding")

    def capture(self) -> None:
        self.graph.capture(self._trial, quiesce=self._experts.catch_up)

    def _trial(self, run: devices.Work) -> list[bytes]:
        """Return the results at two positions, on other inputs than those that were captured."""
        self._experts.empty_cache()  # so each trial must fill it by itself, and leaves the CPU the same experts
        tokens, results = len(self._results), []
        ids = self._reader.sample_ids(min(self._context, tokens + 1))
        for position in range(len(ids) - tokens + 1):
            with self.launching(ids, position):
                run()
            results.append(self.wait().tobytes())
        return results

    @contextlib.contextmanager
    def launching(self, ids: Ids, position: int) -> Iterator[None]:
        """Surround `graph.run()`, which then takes the tokens from ids[position] on. Those before must be cached."""
        wait_for(self._reader.fill(self._host_inputs, ids, position))
        self._buffer.copy_(self._host_buffer, non_blocking=True)
        self._experts.catch_up()
        yield
        self._host_results.copy_(self._results, non_blocking=True)
        self._experts.after_launch()
        self._experts.counters.routes += self._routes

    def wait(self) -> NDArray[np.float32]:
        """Return the results, which the next launch overwrites."""
        devices.synchronize(self._device)
        return self._host_results.numpy()
