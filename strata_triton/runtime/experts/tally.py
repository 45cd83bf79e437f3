"""Count the routes of decode steps to resident experts, which no cache keeps count of, without touching the graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from ... import device as devices
from ...models.batch import ForwardBatch, Routes
from ..planner.needs import Needs

OnRoutes = Callable[[Routes, ForwardBatch], None]


class KeptRoutes:
    """Holds on to a step's tensors of expert ids, so that a graph reuses their memory for nothing else."""

    def __init__(self, needs: Needs, others: OnRoutes | None) -> None:
        """The `others` see the routes too."""
        self._visits, self._others = needs.visits, others
        # By whether they are a graph's, and by micro-batch.
        self._ids: dict[bool, dict[int | None, list[torch.Tensor]]] = {False: {}, True: {}}

    def __call__(self, routes: Routes, batch: ForwardBatch) -> None:
        kept = self._ids[batch.breaks is not devices.EAGER].setdefault(batch.micro_batch, [])
        if len(kept) == len(self._visits) or self._visits[len(kept)] != routes.layer:  # a new pass has begun
            kept.clear()
        kept.append(routes.ids)
        if self._others:
            self._others(routes, batch)

    def of_the_last_step(self, was_replayed: bool) -> Iterable[list[torch.Tensor]]:
        return self._ids[was_replayed].values()


class RouteTally:
    """A few small launches after a step add its routes, and copy the sums to the host."""

    def __init__(self, needs: Needs, device: torch.device) -> None:
        self._experts = needs.config.experts
        self._firsts = torch.tensor(needs.visits, device=device)[:, None, None] * self._experts
        self._counts = torch.zeros(needs.layers * self._experts, dtype=torch.int64, device=device)
        self._one = self._counts.new_ones(1)
        self._on_host = devices.host_buffer((len(self._counts),), torch.int64, device).zero_()

    def add(self, ids: list[torch.Tensor]) -> None:
        """Count the [rows, top-k] ids of each visit. Those of a router that gave NaN may be out of range."""
        routes = (torch.stack(ids).clamp_(0, self._experts - 1) + self._firsts).flatten()
        self._counts.index_add_(0, routes, self._one.expand(len(routes)))
        self._on_host.copy_(self._counts, non_blocking=True)

    def counts(self) -> NDArray[np.int64]:
        return self._on_host.numpy()
