"""The arguments of the mix over a token's states, which takes the place of a plain residual, on both backends.

A token has one open state, which its branches are added to, and some stored ones. With u for an RMS norm without a
weight, the mix by a query q is the sum of softmax(q . u(s) / sqrt(width)) * u(s) over states s.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

STATE_EPSILON = 1e-6  # of u, whatever the model's norms have


class Slots(NamedTuple):
    """Which stored states one mix reads, and where it stores the open one."""

    stored: int  # so many stored states are mixed
    shared: int = 0  # so many of them lie in the first slots
    gap: int = 0  # and the others so many slots further on
    first_message: int = 0  # the slot at which the states of a loop's previous pass begin
    messages: int = 0  # of those
    restarts: bool = False  # the open state is the previous pass's last, so it is mixed with those and not with these
    keep: int = -1  # the slot that gets the open state, if any

    @property
    def mixed(self) -> list[int]:
        return [index + self.gap * (index >= self.shared) for index in range(self.stored)]


@dataclass(frozen=True, eq=False)
class States:
    stored: torch.Tensor  # [slots, tokens, width]: u of each, in the dtype of the controls' matrices
    open: torch.Tensor | None  # float32 [tokens, width]; None stands for zeros


@dataclass(frozen=True, eq=False)
class LoopControl:
    """Changes each input y by the message m, which is a mix of the previous pass's states.

    With g = [u(y), u(m)] @ down, y becomes (1 - tanh(forget @ g)) * y + tanh(gain @ g) * m.
    """

    queries: torch.Tensor  # float32 [inputs, width]
    down: torch.Tensor  # [inputs, 2 * width, rank], in float32 or float16
    up: torch.Tensor  # [inputs, 2, width, rank], likewise: forget, then gain


@dataclass(frozen=True, eq=False)
class Mix:
    """The float32 weights that make each of a branch's inputs."""

    queries: torch.Tensor | None  # [inputs, width]; without them, an input is the open state itself
    norms: torch.Tensor  # [inputs, width]
    epsilon: float  # of those
    control: LoopControl | None = None
