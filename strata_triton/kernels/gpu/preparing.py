"""Get a model's kernels ready, at load."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..tiles import interpreted
from ..tuning.problems import telling_lengths


def prepare(
    read: Callable[[int], object], longest: int, experts: int, used: int, device: torch.device, show: bool
) -> None:
    from ..parity.selftest import compile_and_check  # it imports this package

    def every_choice() -> None:
        for tokens in telling_lengths(longest, experts, used):
            read(tokens)

    if not interpreted(device):  # the interpreter has no compiler or driver that could fail
        compile_and_check(every_choice, device, show)
