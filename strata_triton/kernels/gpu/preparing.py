"""Get a model's kernels ready, at load."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch

from ... import device as devices
from ..expert_shape import Part
from ..tiles import interpreted, triton_version
from ..tuning.problems import telling_lengths

_log = logging.getLogger(__name__)


def prepare(
    read: Callable[[int], object], longest: int, experts: int, used: int, device: torch.device, show: bool
) -> None:
    from ..parity.selftest import compile_and_check  # it imports this package

    def every_choice() -> None:
        for tokens in telling_lengths(longest, experts, used):
            read(tokens)

    if not interpreted(device):  # the interpreter has no compiler or driver that could fail
        compile_and_check(every_choice, device, show)


def reads_host_memory(device: torch.device, part: Part) -> bool:
    """Whether `fetch` can take its bytes from pinned memory. If not, it warns."""
    from ..parity.placement import Fetch

    if device.type == "xpu" and triton_version() < (3, 7):
        fault = "Intel's Triton allows that from 3.7 on, which comes with torch 2.11"
    else:
        fault = "" if device.type == "cpu" else Fetch(part.kind.name, part.columns, pinned=True).run(device).fault
    if fault:
        where = devices.describe(device)
        _log.warning(
            "kernels on %s cannot read pinned memory, so the host serves misses, more slowly: %s", where, fault
        )
    return not fault
