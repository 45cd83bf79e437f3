"""The memory that a model needs, summed from what its layers declare."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...kernels.expert_shape import ExpertShape
from ...kernels.matrices import DECODE_ROWS, stored_bytes
from ...kernels.paths import SCORE_BYTES, STAGING_BYTES, route_bytes
from ...kernels.sampling import scratch_bytes
from ...kernels.scaled import LEAST_SPAN, LONGEST_STEP
from ...models.base import CausalLM
from ...models.cache import CacheSpec
from ...models.config import Config
from ...models.layers.base import Layer, Scratch
from ...options import LoadOptions
from ...support.sizes import MIB
from ..draft_vocabulary import held_bytes
from ..kv_cache import CacheLayout, cache_specs

LOGIT_ROWS = 256  # computed at a time: a whole chunk's logits could take gigabytes
RING_ENTRIES = 5
PASS_TRANSFERS = RING_ENTRIES - 1  # that are multiplied together; each pass costs the host its launches
TRANSFER_BYTES = 64 * MIB  # the most experts' bytes that cross the bus together, which is called a transfer
_LEAST_TRANSFERS = 8  # in a layer, so that the first can be computed while the others are copied
_ROW_BYTES = 4 * MIB  # for the activations of each row of a decode step after the first DECODE_ROWS
_CPU_ROW_BYTES = 30 * MIB  # of the routes that the CPU computes in one layer of a chunk


def weight_bytes(layers: Sequence[Layer], repacked: bool) -> int:
    """Sum the layers' dense weights. A tensor of the file counts once and whole, however its rows are divided."""
    total = sum(layer.derived_bytes for layer in layers)
    for mapped, tensor in {tensor.mapped: tensor for layer in layers for tensor in layer.tensors}.items():
        rows = math.prod(mapped.shape[:-1])
        total += stored_bytes(tensor.kind, rows, tensor.columns) if repacked else rows * tensor.data.shape[2]
    return total


@dataclass(frozen=True)
class Needs:
    """A model's sizes in bytes, whatever the machine. Its methods give the buffers for so many tokens."""

    config: Config
    exact: bool
    repacked: bool  # weights are copied into the Triton kernels' layout, and not used in the mapped file
    dense_bytes: int
    draft_bytes: int  # of the draft head's dense weights, and of its part of the vocabulary
    table_bytes: int  # of the embedding tables, which stay in the file
    position_bytes: int  # of the constants for each position, such as RoPE's
    shapes: tuple[ExpertShape, ...]  # of one expert, in each MoE layer; a dense model has none
    model_layers: int  # how many of those are the model's; a draft head's follow
    visits: tuple[int, ...]  # the model's, in the order in which a forward pass meets them; a looped one repeats
    cache_specs: tuple[CacheSpec, ...]
    layout: CacheLayout
    scratch: Scratch
    epilogue_bytes: int = 0  # of the experts' scales and biases: a part of the dense weights, which a peer has too
    elsewhere: tuple[int, ...] = ()  # in a worker, how many of each layer's experts are not its own

    @classmethod
    def of(cls, model: CausalLM, options: LoadOptions, repacked: bool) -> Needs:
        layers, moe_layers = model.walk(), model.moe_layers
        specs = tuple(cache_specs(model, options).values())
        without_head = model.with_draft_head(None)
        dense_bytes = weight_bytes(without_head.walk(), repacked)
        held = held_bytes(model.draft_head, repacked) if model.draft_head else 0
        matrices = [[(part.kind, part.data.shape[1], part.columns) for part in moe.experts] for moe in moe_layers]
        return cls(
            config=model.config,
            exact=options.precision == "exact",
            repacked=repacked,
            dense_bytes=dense_bytes,
            draft_bytes=weight_bytes(layers, repacked) - dense_bytes + held,
            table_bytes=sum(layer.table.tensor.data.size for layer in layers if layer.table),
            position_bytes=sum(layer.position_bytes for layer in layers),
            shapes=tuple(ExpertShape.of(parts, repacked) for parts in matrices),
            model_layers=len(without_head.moe_layers),
            visits=tuple(layer.number for layer in model.moe_visits),
            cache_specs=specs,
            layout=CacheLayout.of(specs),
            scratch=Scratch.largest(layer.scratch for layer in layers),
            epilogue_bytes=sum(moe.epilogue_bytes for moe in moe_layers),
        )

    def in_layout(self, repacked: bool) -> Needs:
        """Return the experts' sizes for another process, whose kernels may be of the other kind."""
        matrices = ([part[:3] for part in shape.parts] for shape in self.shapes)
        return replace(self, repacked=repacked, shapes=tuple(ExpertShape.of(parts, repacked) for parts in matrices))

    def of_a_worker(self, elsewhere: Sequence[int]) -> Needs:
        """Leave out all but the routed experts."""
        weights = replace(self, dense_bytes=self.epilogue_bytes, table_bytes=0, position_bytes=0, scratch=Scratch())
        return replace(weights, cache_specs=(), layout=CacheLayout.of(()), elsewhere=tuple(elsewhere))

    @property
    def layers(self) -> int:
        """The number of MoE layers, with a draft head's."""
        return len(self.shapes)

    @functools.cached_property
    def passes(self) -> tuple[int, ...]:
        """How often a token goes through each MoE layer. A draft head's counts once."""
        return tuple(max(self.visits.count(layer), 1) for layer in range(self.layers))

    @functools.cached_property
    def largest_expert(self) -> int:
        return max((shape.largest_bytes for shape in self.shapes), default=0)

    @functools.cached_property
    def saved_spans(self) -> list[slice]:
        """The bytes of a sequence's state that must be put back before a step is repeated. Rings need not be."""
        spans: list[slice] = []
        for spec, regions in zip(self.cache_specs, self.layout.states, strict=True):
            if regions and not spec.only_rings:
                first = spans.pop().start if spans and spans[-1].stop == regions[0].offset else regions[0].offset
                spans.append(slice(first, regions[-1].end))
        return spans

    @property
    def saved_state_bytes(self) -> int:
        return sum(span.stop - span.start for span in self.saved_spans)

    def raw_bytes(self, counts: Sequence[int]) -> int:
        """Return the size of so many of each layer's experts, in the file's layout."""
        return sum(count * shape.raw_bytes for count, shape in zip(counts, self.shapes, strict=True))

    def slot_bytes(self, counts: Sequence[int]) -> int:
        """Return the size of so many of each layer's experts, in the kernels' layout."""
        return sum(count * shape.slot_bytes for count, shape in zip(counts, self.shapes, strict=True))

    def step_bytes(self, rows: int, drafts: int) -> int:
        """Return the size of the buffers for decode steps of up to so many rows, which all share them."""
        updates = 4 * drafts * sum(math.prod(spec.draft_updates) for spec in self.cache_specs if spec.draft_updates)
        logits = 3 * 4 * self.config.vocabulary * rows  # the graph's own, the sampler's, and the logprobs
        logits += rows * scratch_bytes(self.config.vocabulary)
        return updates + logits + max(rows - DECODE_ROWS, 0) * _ROW_BYTES

    def chunk_bytes(self, tokens: int, context: int, on_gpu: bool, in_one_block: bool = False) -> int:
        """Return the size of a prefill chunk's activations.

        The experts' buffers can reuse attention's only if both are cut from one block of the allocator's.
        """
        config, scratch = self.config, self.scratch
        result_bytes = 2 if in_one_block and on_gpu and not self.exact else 4
        experts = config.top_k * (result_bytes * config.width + 8 * config.expert_width) + scratch.shared_expert
        experts = max(experts, scratch.ffn)
        layer = max(experts, 2 * scratch.mixer) if in_one_block else experts + 3 * scratch.mixer
        residual = 5 * 4 * config.width + 2 * scratch.residual
        scores = min(SCORE_BYTES, scratch.scores * tokens * (context + 128))
        return tokens * (layer + residual) + scores + (STAGING_BYTES if on_gpu else 0)

    def cpu_rows(self, tokens: int) -> int:
        """Return the most routes that the CPU computes in one layer of a chunk."""
        return min(tokens * self.config.top_k, _CPU_ROW_BYTES // (4 * self.config.width))

    def waiting_chunk_bytes(self, tokens: int) -> int:
        """Return what a chunk keeps while others of its group run: its inputs, its residual and its last branch."""
        config, scratch = self.config, self.scratch
        kept = max(scratch.residual, 4 * config.width) + 8 * config.width + scratch.router + 8 * config.top_k
        return tokens * kept * 9 // 8  # they leave gaps between the running chunk's buffers

    @property
    def layer_bytes(self) -> int:
        """The size of the largest layer's experts, in the kernels' layout."""
        return self.config.experts * max(shape.slot_bytes for shape in self.shapes)

    def logit_bytes(self, tokens: int) -> int:
        return 4 * min(tokens, LOGIT_ROWS) * self.config.vocabulary

    def transfer_bytes(self, tokens: int) -> int:
        """Return the size of one transfer, and so of an entry of the prefill ring, for a chunk of so many tokens."""
        routed = min(tokens * self.config.top_k, self.config.experts)
        return max(min(TRANSFER_BYTES, -(-routed // _LEAST_TRANSFERS) * self.largest_expert), self.largest_expert)

    def repacked_bytes(self, tokens: int, chunks: int) -> int:
        """Return the room for experts that get no slot: those of one pass, or for a group of chunks a whole layer's."""
        return max(PASS_TRANSFERS * self.transfer_bytes(tokens), self.layer_bytes if chunks > 1 else 0)

    def ring_bytes(self, tokens: int, chunks: int) -> int:
        """Return the size of the prefill ring, with the room that its experts are repacked into."""
        return RING_ENTRIES * self.transfer_bytes(tokens) + self.repacked_bytes(tokens, chunks)

    @property
    def staging_bytes(self) -> int:
        """The size of the device's buffer for the misses that the host serves in a decode step."""
        return max(min(self.config.top_k * self.largest_expert, TRANSFER_BYTES), self.largest_expert)

    @property
    def read_buffer_bytes(self) -> int:
        """The size of a host buffer that takes any one transfer from the file."""
        return max(self.transfer_bytes(self.config.experts), self.staging_bytes)

    @property
    def is_halved(self) -> bool:
        """Whether a prefill chunk's rows go into its matmuls, and come out of them, as float16."""
        return self.repacked and not self.exact

    def exchange_bytes(self, tokens: int, sums: bool = False) -> tuple[int, int]:
        """Return the most bytes that go to a peer, and that come back: a row for each route, or one of `sums`.

        Each token's have room to be aligned.
        """
        width, top_k, halved = self.config.width, self.config.top_k, self.is_halved
        out = width * (2 if halved else 4) + 4 + 8 * top_k
        back = top_k * (8 + (2 * width + 4 * -(-width // LEAST_SPAN) if halved else 4 * width))
        return tokens * ((out + 64) // 128 + 1) * 128, tokens * (((out if sums else back) + 64) // 128 + 1) * 128

    def peer_work_bytes(self, tokens: int, on_gpu: bool) -> int:
        """Return the size of a peer's buffers while it computes a chunk. Its experts are loaded through that room."""
        padding = LONGEST_STEP if self.repacked else 0
        work = 8 * tokens * self.config.top_k * (self.config.expert_width + padding) + self.exchange_bytes(tokens)[1]
        work += 3 * 4 * tokens * self.config.width  # the activations in its own form, and their sums
        if not on_gpu:
            return work
        return max(work + (STAGING_BYTES if tokens else 0), self.staging_bytes)

    def longest_context(self, allocation: int) -> int:
        """Return the longest context at which no single tensor is larger than `allocation`."""
        return allocation // max(self.position_bytes, 1)

    def longest_chunk(self, allocation: int) -> int:
        """Return the longest prefill chunk in which no single buffer is larger than `allocation`."""
        config, scratch = self.config, self.scratch
        experts = max(config.top_k * route_bytes(config.width, config.expert_width), scratch.ffn * 2 // 3)
        return max(allocation // max(scratch.mixer, scratch.residual + 4 * config.width, scratch.router, experts), 1)
