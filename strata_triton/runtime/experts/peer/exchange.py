"""A prefill chunk's traffic with one peer: dispatch sends it activations, and combine brings its rows back.

A micro-batch owns the part of each buffer that its tokens do, so two can be under way.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from .... import device as devices
from ....kernels.scaled import CastRows, Results
from ...planner.placement import Mask
from ...planner.plan import Plan
from .client import WorkerClient
from .protocol import Answer, Question, Wire


class Dispatch(NamedTuple):
    """One micro-batch in one layer."""

    question: Question
    cast: CastRows  # its activations, which other streams read
    weights: torch.Tensor
    ids: np.ndarray  # on the host, once the main card has come this far


class Returned(NamedTuple):
    """A peer's reply, which may still be crossing the main card's bus."""

    routes: int  # that it has computed
    insert: Callable[[Results], Results]  # puts its rows among the main card's
    arrival: devices.Fence | None = None
    answer: Answer | None = None
    answered: float = 0.0  # by the host's clock
    seconds: float = 0.0  # that the peer and its network have taken


NOTHING = Returned(0, lambda rows: rows)


class Flight(Protocol):
    """A dispatch on its way to one peer and back."""

    @property
    def sent(self) -> devices.Fence:
        """The point at which its ids and activations have left the main card."""

    def advance(self) -> None:
        """Do whatever it is ready for, without waiting."""

    def wait(self, meanwhile: Callable[[], None]) -> Returned | None:
        """Return the reply, or None if the peer is lost. `meanwhile` advances the other flights."""


class Exchange(abc.ABC):
    def __init__(self, client: WorkerClient, held: Mask, plan: Plan, device: torch.device, sums: bool) -> None:
        self.client, self.held, self.device = client, held, device
        self.wire = Wire(plan.needs.config, plan.needs.is_halved)
        self.out_stride, self.back_stride = plan.needs.exchange_bytes(1, sums)
        self.outbound, self.inbound = devices.SideStream(device), devices.SideStream(device)

    @abc.abstractmethod
    def dispatch(self, dispatch: Dispatch) -> Flight:
        """Start a micro-batch on its way."""

    def send(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> devices.Fence:
        """Copy to the host, beside the main card's later work."""
        with self.outbound.current(devices.Fence(self.device)):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.outbound.fence()

    def drain(self) -> None:
        """Wait for all that has been started, so that the buffers of abandoned work can be freed."""
        self.outbound.synchronize()
        self.inbound.synchronize()
