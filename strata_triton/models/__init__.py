"""The registry of architectures. Each has one file, which builds its model from the parts in `layers/`."""

from __future__ import annotations

from ..modelfile import ModelFile
from . import granitemoe, qwen3moe, qwen4exp, qwen35moe
from .base import CausalLM
from .finder import TensorFinder

ARCHITECTURES: dict[str, type[CausalLM]] = {
    "granitemoe": granitemoe.GraniteMoe,
    "qwen3moe": qwen3moe.Qwen3Moe,
    "qwen35moe": qwen35moe.Qwen35Moe,
    "qwen4exp": qwen4exp.Qwen4Exp,
}


def read_model(file: ModelFile) -> CausalLM:
    """Build a model from a file's header, and check its keys and tensors. No weight is read until `load_all`."""
    name = file.metadata.text("general.architecture")
    if name not in ARCHITECTURES:
        raise file.metadata.error(f"the architecture {name!r} is not supported; use one of {', '.join(ARCHITECTURES)}")
    finder = TensorFinder(file)
    model = ARCHITECTURES[name](finder)
    finder.refuse_unused("the model", "blk.", "output", "rope_", "per_layer_token_embd")
    return model
