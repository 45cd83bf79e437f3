"""Qwen3.5 and Qwen3.6 MoE: the hybrid layers on the plain pre-norm residual."""

from __future__ import annotations

from dataclasses import replace

from ..modelfile import ModelFile
from .config import Config
from .hybrid import read_hybrid


def read_config(file: ModelFile) -> Config:
    return replace(read_hybrid(file, "qwen35moe", silu_gate=True), expert_norm="post_attention_norm")
