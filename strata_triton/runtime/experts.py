"""What the engine asks of the routed experts, and the plain case: all are in VRAM, or mapped for the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from ..kernels.directory import Integers
from ..kernels.paths import PathRules
from ..models.layers import RoutedExperts, Target
from ..models.memory import Sequencer
from ..models.tensors import LayerTensors, ModelTensors
from ..progress import Advance


class Traffic(NamedTuple):
    """Since the load."""

    misses: int = 0  # routes whose expert was not on the device
    file_bytes: int = 0


class Placement(Protocol):
    def pauses_in(self, tokens: int) -> bool:
        """Whether the host must step in during a decode window of this length."""

    def routed(self, layer: int) -> RoutedExperts: ...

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
        """Before each decode step."""

    def send_off(self) -> None:
        """Once a decode step is queued."""

    def forget(self) -> None:
        """Empty the cache, between decode steps."""

    def traffic(self) -> Traffic: ...

    def close(self) -> None: ...


class ResidentExperts:
    def __init__(self, target: Target, layer: LayerTensors, rules: PathRules) -> None:
        self._target, self._rules = target, rules
        (self._gate,), (self._up,), (self._down,) = map(target.matrices, layer.experts)

    def waits_for_host(self, tokens: int, used: int) -> bool:
        weights = self._gate, self._up, self._down
        return self._target.backend.experts_wait_for_host(*weights, tokens * used, self._target.exact, self._rules)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, sequencer: Sequencer) -> torch.Tensor:
        backend, exact = self._target.backend, self._target.exact
        return backend.expert_ffn(x, self._gate, self._up, self._down, ids, shares, exact, self._rules)


class AllResident:
    """The placement in which nothing ever moves."""

    def __init__(self, target: Target, tensors: ModelTensors, used: int, rules: PathRules, advance: Advance) -> None:
        self._used, self._layers = used, []
        for layer in tensors.blocks:
            self._layers.append(ResidentExperts(target, layer, rules))
            advance(1)

    def pauses_in(self, tokens: int) -> bool:
        return False

    def routed(self, layer: int) -> RoutedExperts:
        return self._layers[layer]

    def waits_for_host(self, tokens: int) -> bool:
        return any(layer.waits_for_host(tokens, self._used) for layer in self._layers)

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
