"""What a load asks of the kernels before it runs a model. Triton is imported only where it is used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from .backend import runs_triton
from .expert_shape import Part


def prepare(
    forward: Callable[[int], object], longest: int, experts: int, top_k: int, device: torch.device, show: bool
) -> None:
    """Compile and check all that `forward(tokens)` launches for up to `longest` tokens, with progress if `show`.

    The CPU's kernels compile at their first use instead, and no length needs one of its own.
    """
    if runs_triton(device):
        from .parity import preparing

        preparing.prepare(forward, longest, experts, top_k, device, show)


def reads_host_memory(device: torch.device, part: Part, writes_too: bool = False) -> bool:
    """Return whether `fetch` can take its bytes from pinned memory, and `write_back` put them there. If not, warn."""
    if not runs_triton(device):
        return True
    from .parity import preparing

    return preparing.reads_host_memory(device, part, writes_too)


def compiles_late(device: torch.device) -> bool:
    """Return whether a device's kernels are compiled at their first use, and not by `prepare`."""
    return not runs_triton(device)


def compile_clock(device: torch.device) -> Callable[[], float]:
    """Return a function that gives the seconds which the calling thread has spent on such compiles."""
    if not compiles_late(device):
        return lambda: 0.0
    from .cpu import watching

    return watching.seconds


def showing_late_compiles() -> contextlib.AbstractContextManager[None]:
    from .cpu import watching

    return watching.showing_progress()
