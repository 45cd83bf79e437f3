"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, dense first layers, and biased routing beside a shared expert."""

from __future__ import annotations

import math
from dataclasses import replace

from ..modelfile.metadata import Metadata
from .config import LARGEST_HEAD, Config, read_config
from .finder import TensorFinder
from .glm4moe import find_ffn
from .layers.latent_attention import LatentAttention, LatentSizes
from .layers.moe import read_routing
from .layers.rope import Rope
from .pre_norm import PreNormBlock, PreNormModel

_FLASH_LAYERS, _FLASH_VOCABULARY = (47, 48), 154880  # by which its first files, which name no gating, are known


class DeepSeek2(PreNormModel):
    def __init__(self, finder: TensorFinder) -> None:
        keys, config = finder.file.metadata, read_config(finder.file)
        if keys.non_negative("deepseek2.attention.temperature_scale"):
            raise keys.error("deepseek2.attention.temperature_scale is not supported; use a model without it")
        sizes, scaling = _read_latent_sizes(keys, config), config.rope_scaling
        scale = (sizes.plain + config.rope_dimensions) ** -0.5
        if scaling.original_context and (multiplier := keys.non_negative("deepseek2.rope.scaling.yarn_log_multiplier")):
            # Here YaRN's gain is that of the whole score, and not only of its rotary part.
            scale *= (1 + multiplier * math.log(scaling.factor)) ** 2
            config = replace(config, rope_scaling=replace(scaling, gain=1.0))
        is_flash = config.layers in _FLASH_LAYERS and config.vocabulary == _FLASH_VOCABULARY
        rope, routing = Rope(config, interleaved=True), read_routing(keys, config, sigmoid_by_default=is_flash)

        def block(layer: int) -> PreNormBlock:
            attention = LatentAttention(finder, config, layer, rope, sizes, scale)
            return PreNormBlock(finder, config, layer, attention, find_ffn(finder, config, layer, routing))

        super().__init__(finder, config, map(block, range(config.layers)))


def _read_latent_sizes(keys: Metadata, config: Config) -> LatentSizes:
    """Old files have no `_mla` keys, and give a head's sizes under the plain ones."""
    prefix, rotary = "deepseek2.attention.", config.rope_dimensions
    suffix = "_mla" if prefix + "key_length_mla" in keys.values else ""
    latent = keys.integer(prefix + "kv_lora_rank", most=LARGEST_HEAD - rotary)
    if latent % 2:
        raise keys.error(f"{prefix}kv_lora_rank is {latent}; use a model where it is even")
    return LatentSizes(
        query_rank=keys.integer(prefix + "q_lora_rank", 0, least=0),
        latent=latent,
        plain=keys.integer(f"{prefix}key_length{suffix}", least=rotary + 1, most=LARGEST_HEAD) - rotary,
        value=keys.integer(f"{prefix}value_length{suffix}", most=LARGEST_HEAD),
    )
