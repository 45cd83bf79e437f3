"""The pending result that an executor's `submit` returns, and how the parts of a layer's work are combined."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ...kernels.backend import Kernels
from ...kernels.scaled import Branch, Results, WeightedRows
from ...models.batch import Executor, ForwardBatch, Pending, Ready, Routes


class Offload(Protocol):
    """The CPU or the peers, which compute some of a decode step's routes while the main card computes the others."""

    def wait(self, layer: int, tokens: int) -> None:
        """Block the host until what was submitted for a layer is computed. This runs in a graph break."""

    def add_to(self, values: torch.Tensor) -> None:
        """Queue the addition of those results to the main card's."""


class PendingSum(NamedTuple):
    """The main card's row for each route, and whoever computes the routes that it left as zeros."""

    kernels: Kernels
    experts: int
    routes: Routes
    batch: ForwardBatch
    rows: Results
    peer: Offload | None = None  # they return a row for each route too, so the sum keeps its order and its bits
    cpu: Offload | None = None  # it returns its own weighted sum

    def wait(self) -> torch.Tensor:
        branch = self.wait_for_rows()
        return self.kernels.combine(*branch) if isinstance(branch, WeightedRows) else branch

    def wait_for_rows(self) -> Branch:
        """Leave the weighted sum to the reader, unless the CPU's must be added to it."""
        layer, x, ids, weights, _ = self.routes
        if offloads := [offload for offload in (self.cpu, self.peer) if offload]:
            self.batch.breaks.on_host(_wait_for)(offloads, layer, len(x))
        if self.peer:
            self.peer.add_to(self.rows.values)
        rows = WeightedRows(self.rows, ids, weights, self.experts)
        if not self.cpu:
            return rows
        total = self.kernels.combine(*rows)
        self.cpu.add_to(total)
        return total


def _wait_for(offloads: Sequence[Offload], layer: int, tokens: int) -> None:
    for offload in offloads:
        offload.wait(layer, tokens)


class InGraphBreak(NamedTuple):
    """Runs a prefill executor that needs the host outside a padded graph, on the real rows alone."""

    executor: Executor

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        run = batch.unpadded(functools.partial(self._run, routes.layer, routes.chunk), routes.x.shape[1])
        return Ready(run(routes.x, routes.ids, routes.weights, batch))

    def _run(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, batch: ForwardBatch
    ) -> torch.Tensor:
        return self.executor.submit(Routes(layer, x, ids, weights, chunk), batch).wait()
