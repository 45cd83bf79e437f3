"""What the engine asks of the routed experts, and the plain case: all are in VRAM, or mapped for the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import torch

from ..kernels.expert_shape import ExpertPass
from ..kernels.paths import PathRules
from ..kernels.scaled import Results
from ..kernels.slot_table import Integers
from ..models.layers import RoutedExperts, Target
from ..models.memory import Sequencer
from ..models.tensors import ModelTensors
from ..support.progress import Advance


class Traffic(NamedTuple):
    """Since the load."""

    misses: int = 0  # routes whose expert was not on the device
    file_bytes: int = 0
    helper_bytes: int = 0
    peer_rows: int = 0


class Ending(NamedTuple):
    """How a window's rows become their weighted sum."""

    total: Callable[[Results], torch.Tensor]
    wait: Callable[[], None] | None = None  # for the host to call before, if the peer computes its own experts

    @classmethod
    def alone(cls, target: Target, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int) -> Ending:
        return cls(lambda rows: target.backend.combine(rows, ids, routing_weights, experts))

    def after(self, rows: Results, sequencer: Sequencer) -> torch.Tensor:
        if wait := self.wait:
            sequencer.pause(lambda _: wait())
        return self.total(rows)


class Upkeep(Protocol):
    """All but the work itself."""

    def pauses_in(self, tokens: int) -> bool:
        """Whether the host must step in during a decode window of this length."""

    def open(self, prepare: Callable[[], None], show: bool) -> None:
        """Get ready to run. Meanwhile it calls `prepare`, which may rehearse the layers to compile their kernels."""

    def fill(self, ranking: Integers, show: bool) -> None: ...

    def waits_for_host(self, tokens: int) -> bool:
        """If so, a chunk of this length is not made into graphs."""

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Around every use of the layers."""

    def make_room(self, tokens: int, all_logits: bool) -> None:
        """Before each chunk."""

    def catch_up(self) -> None:
        """Before each decode step, and before a capture."""

    def send_off(self) -> None:
        """Once a decode step is queued."""

    def forget(self) -> None:
        """Empty the cache, between decode steps."""

    def traffic(self) -> Traffic: ...

    def close(self) -> None: ...


class Placement(Upkeep, Protocol):
    def routed(self, layer: int) -> RoutedExperts: ...


class ExpertWork(Upkeep, Protocol):
    """One card's part of each layer."""

    def rows(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, routes: Callable[[], Integers] | None = None
    ) -> Results:
        """For tokens of a prompt chunk. `routes` waits for the router, and gives this card's ids, if not all are."""

    def window(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        routing_weights: torch.Tensor,
        sequencer: Sequencer,
        ending: Ending,
    ) -> torch.Tensor: ...


def waits_for_host(target: Target, layers: Iterable[ExpertPass], routes: int, rules: PathRules) -> bool:
    return any(
        target.backend.experts_wait_for_host(gate, up, down, routes, target.exact, rules) for gate, up, down in layers
    )


class Unmoving:
    """The upkeep of experts that never move."""

    def pauses_in(self, tokens: int) -> bool:
        return False

    def working(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def traffic(self) -> Traffic:
        return Traffic()

    def open(self, prepare: Callable[[], None], show: bool) -> None:
        prepare()

    def fill(self, ranking: Integers, show: bool) -> None: ...

    def make_room(self, tokens: int, all_logits: bool) -> None: ...

    def catch_up(self) -> None: ...

    def send_off(self) -> None: ...

    def forget(self) -> None: ...

    def close(self) -> None: ...


class AllResident(Unmoving):
    def __init__(self, target: Target, tensors: ModelTensors, used: int, rules: PathRules, advance: Advance) -> None:
        self._target, self._used, self._rules, self._layers = target, used, rules, list[ExpertPass]()
        for layer in tensors.blocks:
            self._layers.append([target.matrices(part)[0] for part in layer.experts])
            advance(1)

    def routed(self, layer: int) -> RoutedExperts:
        backend, exact, rules, (gate, up, down) = (
            self._target.backend,
            self._target.exact,
            self._rules,
            self._layers[layer],
        )
        return lambda x, ids, routing_weights, _: backend.expert_ffn(
            x, gate, up, down, ids, routing_weights, exact, rules
        )

    def waits_for_host(self, tokens: int) -> bool:
        return waits_for_host(self._target, self._layers, tokens * self._used, self._rules)
