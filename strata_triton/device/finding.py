"""Which devices there are, and which one a name means."""

from __future__ import annotations

import logging
import re

import torch

from .. import installation, pci
from ..errors import ArgumentError, DeviceError
from . import vendor
from .traits import is_integrated
from .vendor import torch_build

_log = logging.getLogger(__name__)

_KINDS = ("xpu", "cuda")


def gpus() -> list[torch.device]:
    return [torch.device(kind, index) for kind in _KINDS for index in range(vendor.count(kind))]


def why_no_xpu() -> list[installation.Fault]:
    return installation.why_no_xpu(torch.__version__, torch_build())


def arc_is_unseen() -> bool:
    """Whether the machine has a discrete Intel card that torch cannot use."""
    return not vendor.count("xpu") and any(pci.is_discrete(gpu.device_id) for gpu in pci.intel_gpus())


def resolve(name: str | torch.device) -> torch.device:
    """A device that exists. "auto" prefers a discrete card, and then XPU to CUDA; the CPU comes last."""
    text = str(name).strip().lower()
    if text == "auto" and (present := gpus()):
        return _best(present)
    if text == "auto" and arc_is_unseen():
        _log.warning("running on the CPU, since %s", installation.advice(why_no_xpu()))
    if text in ("auto", "cpu", "cpu:0"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"(xpu|cuda)(?::([0-9]{1,3}))?", text)):
        raise ArgumentError(f"device must be 'auto', 'cpu', 'xpu:N' or 'cuda:N', not {name!r}")
    kind, count = match[1], vendor.count(match[1])
    if count == 0 and kind == "xpu":
        raise DeviceError(f"there is no xpu device; {installation.advice(why_no_xpu())}; or use device 'cpu'")
    if count == 0:
        raise DeviceError(
            f"torch {torch.__version__} finds no cuda device: "
            "install NVIDIA's driver and a CUDA build of torch, or use device 'cpu'"
        )
    if match[2] is None:
        return _best([torch.device(kind, index) for index in range(count)])
    if int(match[2]) >= count:
        raise DeviceError(f"there is no {text}; choose from {kind}:0 to {kind}:{count - 1}")
    return torch.device(kind, int(match[2]))


def _best(present: list[torch.device]) -> torch.device:
    """Among equals, the one that the program has made current."""
    return min(
        present,
        key=lambda gpu: (is_integrated(gpu), _KINDS.index(gpu.type), gpu.index != vendor.api(gpu).current_device()),
    )
