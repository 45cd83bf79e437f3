"""Get a model's kernels ready, at load."""

from __future__ import annotations

import logging
from collections.abc import Callable

import torch
import triton

from ... import device as devices
from ...support import installation
from ..expert_shape import Part
from ..tiles import interpreted, triton_version
from ..tuning.problems import telling_lengths
from . import selftest
from .placement import Fetch
from .write_back import WriteBack

_log = logging.getLogger(__name__)


def target_faults(device: torch.device) -> list[installation.Fault]:
    """Return what Triton's target lacks, of the features that the family's tiles count on."""
    if device.type != "xpu" or devices.family(device) != "battlemage":
        return []
    try:
        with devices.using(device):
            target = triton.compiler.make_backend(triton.runtime.driver.active.get_current_target()).properties
    except Exception:  # then no kernel starts either, and the first one says why
        return []
    if target["has_subgroup_matrix_multiply_accumulate"]:
        return []
    return [installation.unused_matrix_unit(devices.describe(device))]


def warn_of_target(device: torch.device) -> None:
    for fault in target_faults(device):
        _log.warning("%s", fault)


def prepare(
    forward: Callable[[int], object], longest: int, experts: int, top_k: int, device: torch.device, show: bool
) -> None:
    def every_choice() -> None:
        for tokens in telling_lengths(longest, experts, top_k):
            forward(tokens)

    if not interpreted(device):  # the interpreter has no compiler or driver that could fail
        warn_of_target(device)
        selftest.compile_and_check(every_choice, device, show)


def reads_host_memory(device: torch.device, part: Part, writes_too: bool = False) -> bool:
    """Return whether `fetch` can take its bytes from pinned memory, and `write_back` put them there. If not, warn."""
    if device.type == "xpu" and triton_version() < (3, 7):
        fault = "Intel's Triton allows that from 3.7 on, which comes with torch 2.11"
    else:
        fault = "" if device.type == "cpu" else Fetch(part.kind.name, part.columns, pinned=True).run(device).fault
    if writes_too and not fault and device.type != "cpu":
        fault = WriteBack(part.kind.name, part.columns, pinned=True).run(device).fault
    if fault:
        where = devices.describe(device)
        _log.warning(
            "kernels on %s cannot read pinned memory, so the host serves misses, more slowly: %s", where, fault
        )
    return not fault
