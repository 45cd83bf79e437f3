"""Which devices there are, and which one a name means."""

from __future__ import annotations

import logging
import re

import torch

from ..support import installation, pci
from ..support.errors import ArgumentError, DeviceError
from . import vendor
from .traits import describe, is_integrated, is_too_old
from .vendor import torch_build

_log = logging.getLogger(__name__)

_VENDORS = {"xpu": (pci.INTEL,), "cuda": (pci.NVIDIA, pci.AMD)}
_KINDS = tuple(_VENDORS)


def gpus() -> list[torch.device]:
    return [torch.device(kind, index) for kind in _KINDS for index in range(vendor.count(kind))]


def why_none(kind: str) -> list[installation.Fault]:
    """Why torch finds no device of this kind, "xpu" or "cuda"."""
    explain = installation.why_no_xpu if kind == "xpu" else installation.why_no_cuda
    return explain(torch.__version__, torch_build())


def unseen_kinds() -> list[str]:
    """The kinds of which the machine has a card, and torch no device."""
    return [kind for kind in _KINDS if not vendor.count(kind) and any(gpu.is_card for gpu in pci.gpus(*_VENDORS[kind]))]


def resolve(name: str | torch.device) -> torch.device:
    """A device that exists. "auto" prefers a discrete card, and then XPU to CUDA; the CPU comes last."""
    text = str(name).strip().lower()
    if text == "auto" and (present := gpus()):
        return _best(present)
    if text == "auto" and (unseen := unseen_kinds()):
        _log.warning("running on the CPU, since %s", installation.advice(why_none(unseen[0])))
    if text in ("auto", "cpu", "cpu:0"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"(xpu|cuda)(?::([0-9]{1,3}))?", text)):
        raise ArgumentError(f"device must be 'auto', 'cpu', 'xpu:N' or 'cuda:N', not {name!r}")
    kind, count = match[1], vendor.count(match[1])
    if count == 0:
        raise DeviceError(f"there is no {kind} device; {installation.advice(why_none(kind))}; or use device 'cpu'")
    if match[2] is None:
        return _best([torch.device(kind, index) for index in range(count)])
    if int(match[2]) >= count:
        raise DeviceError(f"there is no {text}; choose from {kind}:0 to {kind}:{count - 1}")
    return torch.device(kind, int(match[2]))


def _best(present: list[torch.device]) -> torch.device:
    """Among equals, the one that the program has made current."""

    def rank(gpu: torch.device) -> tuple[int, ...]:
        is_current = gpu.index == vendor.api(gpu).current_device()
        return is_too_old(gpu), is_integrated(gpu), _KINDS.index(gpu.type), not is_current

    return min(present, key=rank)


def check_age(device: torch.device) -> None:
    """Refuse a card for which the kernels cannot be compiled."""
    if is_too_old(device):
        properties = vendor.properties(device)
        raise DeviceError(
            f"{describe(device)} has compute capability {properties.major}.{properties.minor}, and the kernels need "
            "7.5, as in the GTX 16 and RTX 20 series; use a newer card, or device 'cpu'"
        )
