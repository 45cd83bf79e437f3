"""The layers that look at earlier tokens."""

from __future__ import annotations

import torch

from ..device import phases
from ..kernels.heads import HeadNorms, RopeTable
from ..kernels.hybrids import Convolution, DeltaRule, Indexer, Selection
from ..kernels.matrices import DECODE_ROWS
from .config import Config
from .layers import Linear, Target
from .memory import Memory, Sequencer, Span
from .tensors import AttentionTensors, DeltaTensors


class _BlockChooser:
    def __init__(
        self,
        target: Target,
        config: Config,
        tensors: AttentionTensors,
        layer: int,
        memory: Memory,
        rope_table: RopeTable,
    ) -> None:
        sizes = config.indexer
        assert sizes
        self._backend, self._rotation, ratio = target.backend, rope_table, sizes.ratios[layer]
        self._state = memory.take_state(memory.footprint.mixer_state(layer))
        norms = HeadNorms(target.floats(*tensors.indexer_norms), config.epsilon)
        keys = memory.take_rows(1, sizes.size, memory.footprint.dtype, ratio)
        self._indexer = Indexer(norms, keys, self._state.tensors[0], ratio, sizes.tokens // ratio)

    def _index(self, projected: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        return self._backend.index_tokens(projected, self._indexer, self._rotation, start)

    def index(self, projected: torch.Tensor, span: Span) -> torch.Tensor:
        return span.carry(self._state, self._index, projected)

    def __call__(self, projected: torch.Tensor, span: Span) -> Selection | None:
        """None while every token reads every position."""
        queries, dense = self.index(projected, span), self._indexer.dense_positions
        if span.end <= dense:
            return None
        skipped = max(dense - span.first, 0) if len(queries) > DECODE_ROWS else 0
        return self._backend.choose_blocks(queries, self._indexer, span.start, skipped, span.end)


class Attention:
    def __init__(
        self,
        target: Target,
        config: Config,
        tensors: AttentionTensors,
        layer: int,
        memory: Memory,
        rope_table: RopeTable,
    ) -> None:
        self._backend, self._config, self._rotation, self._cache = (
            target.backend,
            config,
            rope_table,
            memory.take_cache(),
        )
        self._project, self._output = Linear(target, *tensors.projections), Linear(target, tensors.output)
        self._norms = HeadNorms(target.floats(*tensors.head_norms), config.epsilon) if tensors.head_norms else None
        self._columns = sum(part.data.shape[1] for part in tensors.projections[:3])
        sparse = config.block_ratio(layer)
        self._choose = _BlockChooser(target, config, tensors, layer, memory, rope_table) if sparse else None

    def _cache_keys(self, projected: torch.Tensor, span: Span) -> torch.Tensor:
        gated = self._config.gated_attention
        return self._backend.rotate_and_cache(projected, self._norms, self._rotation, self._cache, span.start, gated)

    def remember(self, x: torch.Tensor, span: Span) -> None:
        """Only what later tokens need of these."""
        projected = self._project(x)
        if self._choose:
            self._choose.index(projected[:, self._columns :], span)
        self._cache_keys(projected[:, : self._columns], span)

    def _attend(self, projected: torch.Tensor, span: Span) -> torch.Tensor:
        config, gates, selection = self._config, None, None
        if self._choose:
            phases.begin("indexer")
            selection, projected = self._choose(projected[:, self._columns :], span), projected[:, : self._columns]
            phases.begin("attention")
        if config.gated_attention:
            gates = projected.unflatten(1, (-1, config.head_size))[:, 1 : 2 * config.heads : 2]
        queries = self._cache_keys(projected, span)
        return self._backend.attend(queries, self._cache, span.start, config.attention_scale, gates, selection)

    def __call__(self, x: torch.Tensor, sequencer: Sequencer) -> torch.Tensor:
        phases.begin("attention")
        return self._output(sequencer.apply(self._attend, self._project(x), self._output.columns))


class DeltaNet:
    def __init__(self, target: Target, config: Config, tensors: DeltaTensors, layer: int, memory: Memory) -> None:
        assert config.delta
        self._target, self._state = target, memory.take_state(memory.footprint.mixer_state(layer))
        self._project, self._output = Linear(target, *tensors.projections), Linear(target, tensors.output)
        ring, state = self._state.tensors
        convolution = Convolution(target.floats(tensors.taps).T.contiguous(), ring)
        rates, norm = target.floats(*tensors.rates), target.floats(tensors.norm)[0]
        updates = memory.take_updates(state)
        self._rule = DeltaRule(convolution, rates, norm, config.epsilon, config.delta.silu_gate, state, updates)

    def _mix(self, projected: torch.Tensor, span: Span) -> torch.Tensor:
        backend, exact, drafts = self._target.backend, self._target.exact, (len(projected) - 1) * span.decodes
        return span.carry(
            self._state, lambda rows, start: backend.delta_rule(rows, self._rule, start, exact, drafts), projected
        )

    def __call__(self, x: torch.Tensor, sequencer: Sequencer) -> torch.Tensor:
        phases.begin("delta net")
        return self._output(sequencer.apply(self._mix, self._project(x), self._output.columns))
