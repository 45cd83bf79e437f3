"""What a model takes of memory, from its file's header alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels.expert_shape import ExpertShape
from ..kernels.matrices import DECODE_ROWS, stored_bytes
from ..kernels.paths import SCORE_BYTES, STAGING_BYTES, route_bytes
from ..kernels.scaled import LEAST_SPAN, LONGEST_STEP
from ..models.config import Config
from ..models.finder import FileTensor
from ..models.memory import Footprint
from ..models.tensors import ModelTensors
from ..support.sizes import MIB
from .checkpoints import CHECKPOINTS
from .pages import SHELF_BYTES

LOGIT_ROWS = 256  # computed at a time: a whole chunk's could take gigabytes
LONGEST_GRAPH = 512  # tokens of a chunk that is replayed
RING_ENTRIES = 5
BATCH_BYTES = 64 * MIB  # of experts that cross the bus together
_TOKENS_PER_BATCH = 1024  # on an H100, a layer's other work on so many takes as long as a batch's copy
_GRAPH_BYTES = 32 * MIB  # of one more window's activations, as torch rounds them, and its nodes
_LEAST_BATCHES = 8  # in a layer, so that the first can compute while the others are copied


def batches_at_once(tokens: int) -> int:
    """That a chunk sends ahead of a layer's routes, and that it multiplies in one pass."""
    return min(-(-tokens // _TOKENS_PER_BATCH), RING_ENTRIES - 1)


@dataclass(frozen=True)
class Needs:
    footprint: Footprint
    dense_bytes: int
    shapes: tuple[ExpertShape, ...]  # of each layer's experts, and last the draft head's
    draft_bytes: int = 0  # of that head, without its routed experts
    table_bytes: int = 0  # of the embeddings and n-grams, which stay in the file

    @classmethod
    def of(cls, footprint: Footprint, tensors: ModelTensors, repacked: bool) -> Needs:
        routed = {part.mapped for layer in tensors.blocks for part in layer.experts}

        def dense_bytes(held: list[FileTensor]) -> int:
            return sum(
                stored_bytes(tensor.kind, tensor.data.shape[1], tensor.columns) if repacked else tensor.data.size
                for tensor in held
                if tensor.mapped not in routed
            )

        shapes = tuple(
            ExpertShape.of([(part.kind, part.data.shape[1], part.columns) for part in layer.experts], repacked)
            for layer in tensors.blocks
        )
        head = tensors.head.on_device if tensors.head else []
        tables = sum(table.data.size for table in tensors.tables)
        return cls(footprint, dense_bytes(tensors.on_device), shapes, dense_bytes(head), tables)

    @property
    def config(self) -> Config:
        return self.footprint.config

    @property
    def largest_expert(self) -> int:
        return max(shape.largest_bytes for shape in self.shapes)

    @property
    def window_experts(self) -> int:
        """The most that a layer needs at once in a decode window."""
        return min(DECODE_ROWS * self.config.top_k, self.config.experts)

    def raw_bytes(self, experts: Sequence[int]) -> int:
        """Of so many of each layer."""
        return sum(count * shape.raw_bytes for count, shape in zip(experts, self.shapes, strict=True))

    def slot_bytes(self, experts: Sequence[int]) -> int:
        return sum(count * shape.slot_bytes for count, shape in zip(experts, self.shapes, strict=True))

    def cache_bytes(self, context: int) -> int:
        """Keys, values, recurrent state and the table of rotations."""
        return self.footprint.bytes_for(context) + context * 4 * self.config.rope_dimensions

    def window_bytes(self, tokens: int) -> int:
        """What drafting adds, for windows of up to so many."""
        logits = 4 * self.config.vocabulary * tokens * (tokens + 1)  # each length's, and its graph's
        return 4 * math.prod(self.footprint.drafts_shape()) + logits + _GRAPH_BYTES * (tokens - 1)

    def checkpoint_bytes(self, context: int) -> int:
        return CHECKPOINTS * 4 * self.footprint.recurrent_floats() + min(SHELF_BYTES, 4 * self.cache_bytes(context))

    def chunk_bytes(self, tokens: int, context: int, on_gpu: bool, in_one_block: bool = False) -> int:
        """A chunk's activations. Unless they are cut from one block, the experts' and a mixer's count side by side."""
        config, mixer = self.config, self._projected_columns
        results = config.width // 2 if in_one_block and on_gpu and not self.footprint.exact else config.width
        experts = config.top_k * (results + 2 * config.expert_width) + 3 * config.shared_width
        floats = max(experts, 2 * mixer) if in_one_block else experts + 3 * mixer
        scores = min(SCORE_BYTES, 4 * tokens * (context + 128)) if config.indexer else 0
        return 4 * tokens * (floats + 5 * config.width + 2 * self._stream_columns) + scores + STAGING_BYTES * on_gpu

    def logit_bytes(self, tokens: int) -> int:
        return 4 * min(tokens, LOGIT_ROWS) * self.config.vocabulary

    def batch_bytes(self, tokens: int) -> int:
        """That an entry of the ring holds, for a chunk."""
        routed = min(tokens * self.config.top_k, self.config.experts)
        return max(min(BATCH_BYTES, -(-routed // _LEAST_BATCHES) * self.largest_expert), self.largest_expert)

    def ring_bytes(self, tokens: int) -> int:
        """With the slots that a pass is repacked into."""
        return (RING_ENTRIES + batches_at_once(tokens)) * self.batch_bytes(tokens)

    @property
    def landing_bytes(self) -> int:
        """For the misses that the host serves in a decode window."""
        return max(min(self.config.top_k * self.largest_expert, BATCH_BYTES), self.largest_expert)

    @property
    def staging_bytes(self) -> int:
        """On the host, for one batch from the file."""
        return max(self.batch_bytes(self.config.experts), self.landing_bytes)

    def exchange_bytes(self, tokens: int, repacked: bool) -> tuple[int, int]:
        """That go to a peer, and the most that come back. A token's have room to be aligned."""
        width, used, halved = self.config.width, self.config.top_k, repacked and not self.footprint.exact
        out = (width + -width % LONGEST_STEP) * (2 if halved else 4) + 4 + 4 * used
        back = used * (8 + (2 * width + 4 * -(-width // LEAST_SPAN) if halved else 4 * width))
        return tokens * ((out + 32) // 128 + 1) * 128, tokens * ((back + 32) // 128 + 1) * 128

    def peer_work_bytes(self, tokens: int, repacked: bool, on_gpu: bool) -> int:
        """A peer's buffers while it computes a chunk. Its experts are loaded through the same room."""
        hidden = 8 * tokens * self.config.top_k * (self.config.expert_width + LONGEST_STEP * repacked)
        work = hidden + self.exchange_bytes(tokens, repacked)[1] + STAGING_BYTES * (on_gpu and tokens > 0)
        return max(work, self.landing_bytes * on_gpu)

    def longest_context(self, allocation: int) -> int:
        """At which no single buffer passes that size."""
        config, (size, dtype) = self.config, self.footprint.key_value_rows[0]
        return allocation // max(config.kv_heads * size * dtype.itemsize, 4 * config.rope_dimensions)

    def longest_chunk(self, allocation: int) -> int:
        """Likewise."""
        config = self.config
        router = config.experts + 3 * config.shared_width
        dense = 4 * max(self._projected_columns, self._stream_columns + config.width, router)
        return max(allocation // max(dense, config.top_k * route_bytes(config.width, config.expert_width)), 1)

    @property
    def _projected_columns(self) -> int:
        """Of the widest mixer."""
        config, delta, indexer = self.config, self.config.delta, self.config.indexer
        attention = ((1 + config.gated_attention) * config.heads + 2 * config.kv_heads) * config.head_size
        attention += (indexer.heads + 1) * indexer.size if indexer else 0
        return max(attention, delta.channels + delta.heads * (delta.size + 2) if delta else 0)

    @property
    def _stream_columns(self) -> int:
        return self.config.streams.count * self.config.width if self.config.streams else 0
