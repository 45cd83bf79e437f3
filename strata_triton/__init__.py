"""Run GGUF mixture-of-experts models through Triton kernels that decode the weights inside the GEMM."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from .api import Model, generate, load
from .runtime.results import Chunk, Completion, Stats
from .support import ipex as _ipex
from .support.errors import StrataError
from .text.calls import ToolCall
from .text.replies import ReplyParser

if TYPE_CHECKING:
    from . import kernels

__version__ = "0.1.0"
__all__ = [
    "Chunk",
    "Completion",
    "Model",
    "ReplyParser",
    "Stats",
    "StrataError",
    "ToolCall",
    "generate",
    "kernels",
    "load",
]

_ipex.keep_torch_from_importing_a_mismatch()  # nothing above has imported torch


def __getattr__(name: str) -> ModuleType:
    if name == "kernels":  # on demand, since it brings in torch
        return importlib.import_module(".kernels", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
