"""The architectures. Each reads its keys into a `Config`, which the shared layers are built from."""

from __future__ import annotations

from ..modelfile import ModelFile
from . import granitemoe, qwen3moe, qwen4exp, qwen35moe
from .config import Config

_ARCHITECTURES = {
    "granitemoe": granitemoe.read_config,
    "qwen3moe": qwen3moe.read_config,
    "qwen35moe": qwen35moe.read_config,
    "qwen4exp": qwen4exp.read_config,
}


def read_config(file: ModelFile) -> Config:
    name = file.metadata.text("general.architecture")
    if name not in _ARCHITECTURES:
        raise file.metadata.error(f"the architecture {name!r} is not supported; use one of {', '.join(_ARCHITECTURES)}")
    return _ARCHITECTURES[name](file)
