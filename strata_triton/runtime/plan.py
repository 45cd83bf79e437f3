"""What a model will need, worked out before anything is allocated: on Arc, too much hangs the host."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from ..errors import DeviceError
from ..kernels.paths import SCORE_BYTES, STAGING_BYTES, route_bytes
from ..models.config import Config
from ..models.memory import Footprint
from .checkpoints import CHECKPOINTS
from .options import LoadOptions
from .pages import SHELF_BYTES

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


def make_plan(
    footprint: Footprint, options: LoadOptions, weight_bytes: int, on_gpu: bool, largest_allocation: int
) -> Plan:
    config = footprint.config
    context = options.context or min(DEFAULT_CONTEXT, config.trained_context)
    if context > config.trained_context:
        _log.warning("the model was trained on %d tokens, so text may be poor past that", config.trained_context)
    prefill = min(options.prefill or (_GPU_PREFILL if on_gpu else _CPU_PREFILL), context)
    prefill = _within(largest_allocation, footprint, context, prefill)
    cache_bytes = footprint.bytes_for(context) + context * 4 * config.rope_dimensions
    buffer_bytes = prefill * 4 * _floats_per_token(config) + SCORE_BYTES * bool(config.indexer)
    if on_gpu:
        buffer_bytes += _RESERVE + STAGING_BYTES
    else:  # where checkpoints share the memory
        cache_bytes += CHECKPOINTS * 4 * footprint.recurrent_floats() + min(SHELF_BYTES, 4 * cache_bytes)
    return Plan(context, prefill, weight_bytes, cache_bytes, buffer_bytes)


def _projected_columns(config: Config) -> int:
    """Of the widest mixer."""
    delta, indexer = config.delta, config.indexer
    attention = ((1 + config.gated_attention) * config.heads + 2 * config.kv_heads) * config.head_size
    attention += (indexer.heads + 1) * indexer.size if indexer else 0
    return max(attention, delta.channels + delta.heads * (delta.size + 2) if delta else 0)


def _stream_columns(config: Config) -> int:
    return config.streams.count * config.width if config.streams else 0


def _floats_per_token(config: Config) -> int:
    """Torch keeps what it has freed, so the experts' buffers and a mixer's count side by side."""
    experts = config.experts_used * (config.width + 2 * config.expert_width) + 3 * config.shared_width
    return experts + 3 * _projected_columns(config) + 5 * config.width + 2 * _stream_columns(config)


def _within(limit: int, footprint: Footprint, context: int, prefill: int) -> int:
    """The prefill at which no single buffer passes `limit`. A context cannot be cut unasked, so that raises."""
    config, (size, dtype) = footprint.config, footprint.key_value_rows[0]
    longest = limit // max(config.kv_heads * size * dtype.itemsize, 4 * config.rope_dimensions)
    if context > longest:
        raise DeviceError(
            f"a layer's cache for {context} tokens passes the card's limit for one allocation; "
            f"lower context to {longest}"
        )
    router = config.experts + 3 * config.shared_width
    dense_bytes = 4 * max(_projected_columns(config), _stream_columns(config) + config.width, router)
    most = max(limit // max(dense_bytes, config.experts_used * route_bytes(config.width, config.expert_width)), 1)
    if prefill > most:
        _log.warning("prefill is lowered to %d, or a buffer would pass the card's limit for one allocation", most)
    return min(prefill, most)
