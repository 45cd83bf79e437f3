"""What a model will need, worked out before anything is allocated: on Arc, too much hangs the host."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from ..errors import DeviceError
from ..kernels.paths import STAGING_BYTES, route_bytes
from ..models.config import Config
from .options import LoadOptions

_log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 8192
_GPU_PREFILL, _CPU_PREFILL = 4096, 512
_RESERVE = 256 << 20  # for compiled kernels, the graph and uploads
_GIB = 1 << 30


@dataclass(frozen=True)
class Plan:
    context: int
    prefill: int
    weight_bytes: int
    cache_bytes: int
    buffer_bytes: int

    def check_fits(self, free: int, where: str) -> None:
        needed = self.weight_bytes + self.cache_bytes + self.buffer_bytes
        if needed > free:
            remedy = (
                "use a smaller quantization or device 'cpu'" if self.weight_bytes > free else "lower context or prefill"
            )
            raise DeviceError(
                f"the model needs {needed / _GIB:.1f} GiB on {where}, but {free / _GIB:.1f} GiB are free "
                f"(weights {self.weight_bytes / _GIB:.1f}, a context of {self.context} {self.cache_bytes / _GIB:.1f}, "
                f"chunks of {self.prefill} {self.buffer_bytes / _GIB:.1f}); {remedy}"
            )


def make_plan(config: Config, options: LoadOptions, weight_bytes: int, on_gpu: bool, largest_allocation: int) -> Plan:
    context = options.context or min(DEFAULT_CONTEXT, config.trained_context)
    if context > config.trained_context:
        _log.warning("the model was trained on %d tokens, so text may be poor past that", config.trained_context)
    prefill = min(options.prefill or (_GPU_PREFILL if on_gpu else _CPU_PREFILL), context)
    item_bytes = 4 if options.precision == "exact" else 2
    prefill = _within(largest_allocation, config, context, prefill, item_bytes)
    cache_per_token = 2 * config.layers * config.kv_heads * config.head_size * item_bytes + 4 * config.rope_dimensions
    floats_per_token = (
        config.experts_used * (config.width + 2 * config.expert_width)
        + 3 * (config.heads + config.kv_heads) * config.head_size
        + 5 * config.width
    )
    buffer_bytes = prefill * 4 * floats_per_token + (_RESERVE + STAGING_BYTES) * on_gpu
    return Plan(context, prefill, weight_bytes, context * cache_per_token, buffer_bytes)


def _within(limit: int, config: Config, context: int, prefill: int, item_bytes: int) -> int:
    """The prefill at which no single buffer passes `limit`. A context cannot be cut unasked, so that raises."""
    longest = limit // max(config.kv_heads * config.head_size * item_bytes, 4 * config.rope_dimensions)
    if context > longest:
        raise DeviceError(
            f"a layer's cache for {context} tokens passes the card's limit for one allocation; "
            f"lower context to {longest}"
        )
    attention_bytes = 4 * (config.heads + 2 * config.kv_heads) * config.head_size
    expert_bytes = config.experts_used * route_bytes(config.width, config.expert_width)
    most = max(limit // max(attention_bytes, expert_bytes, 4 * config.experts), 1)
    if prefill > most:
        _log.warning("prefill is lowered to %d, or a buffer would pass the card's limit for one allocation", most)
    return min(prefill, most)
