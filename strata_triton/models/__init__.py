"""The registry of architectures. Each has one file, which builds its model from the parts in `layers/`."""

from __future__ import annotations

from ..modelfile import ModelFile
from . import (
    deepseek2,
    gemma4,
    glm4moe,
    gpt_oss,
    granitemoe,
    inkling2_loop,
    minimax_m2,
    qwen3moe,
    qwen3next,
    qwen4exp,
    qwen35,
    qwen35moe,
)
from .base import CausalLM
from .finder import TensorFinder

ARCHITECTURES: dict[str, type[CausalLM]] = {
    "deepseek2": deepseek2.DeepSeek2,
    "gemma4": gemma4.Gemma4,
    "glm4moe": glm4moe.Glm4Moe,
    "gpt-oss": gpt_oss.GptOss,
    "granitemoe": granitemoe.GraniteMoe,
    "minimax-m2": minimax_m2.MiniMaxM2,
    "inkling2_loop": inkling2_loop.Inkling2Loop,
    "qwen3moe": qwen3moe.Qwen3Moe,
    "qwen3next": qwen3next.Qwen3Next,
    "qwen35": qwen35.Qwen35,
    "qwen35moe": qwen35moe.Qwen35Moe,
    "qwen4exp": qwen4exp.Qwen4Exp,
}


def read_model(file: ModelFile) -> CausalLM:
    """Build a model from a file's header, and check its keys and tensors. No weight is read until `load_all`."""
    name = file.metadata.text("general.architecture")
    if name == "inkling2" and any(key.endswith("num_loops") for key in file.metadata.values):
        raise file.metadata.error(
            "this early conversion of a looped Inkling (architecture 'inkling2', with num_loops) is not supported; "
            "use a newer one, whose architecture is 'inkling2_loop'"
        )
    if name not in ARCHITECTURES:
        raise file.metadata.error(f"the architecture {name!r} is not supported; use one of {', '.join(ARCHITECTURES)}")
    finder = TensorFinder(file)
    model = ARCHITECTURES[name](finder)
    layers, mtp_layers = model.config.layers, model.config.mtp_layers
    finder.skip(*(f"blk.{block}." for block in range(layers, layers + mtp_layers)))  # they are a draft head's
    finder.refuse_unused("the model", "blk.", "output", "rope_", "token_embd", "per_layer_token_embd")
    return model
