"""The multi-token prediction head: one more attention layer, fed a token and the model's state before that token."""

from __future__ import annotations

import torch

from ..device import phases
from ..kernels.heads import RopeTable
from ..kernels.hybrids import HyperState, Joining
from .config import Config
from .layers import Linear, MixtureOfExperts, RoutedExperts, Target
from .lookup import Packet
from .memory import Memory, Sequencer, Span
from .mixers import Attention
from .residual import Residual, carried_state, reader
from .tensors import AttentionTensors, HeadTensors


class DraftHead:
    def __init__(
        self, target: Target, config: Config, tensors: HeadTensors, experts: RoutedExperts, memory: Memory,
        rope_table: RopeTable, output: Linear,
    ) -> None:  # fmt: skip
        self._backend, self._config, self._embedding, layer = target.backend, config, tensors.embedding, tensors.layer
        assert isinstance(layer.mixer, AttentionTensors)
        self._state = memory.take_state(memory.footprint.head_state())
        norms = torch.cat([target.floats(norm).view(-1, config.width) for norm in tensors.norms])
        self._joining = Joining(norms, config.epsilon, self._state.tensors[0])
        self._project, self._output = Linear(target, tensors.projection), output
        self._attention = Attention(target, config, layer.mixer, config.layers, memory, rope_table)
        self._experts = MixtureOfExperts(target, config, layer, experts)
        self._mixer_read, self._expert_read, self._output_read = (
            reader(target, config, own, 1.0) for own in (layer.mixer_read, layer.expert_read, tensors.output_read)
        )

    def _expand(self, rows: torch.Tensor) -> torch.Tensor:
        return self._backend.expand(rows, self._embedding.kind, self._embedding.columns)

    def _first_read(self, joined: torch.Tensor) -> tuple[Residual, torch.Tensor]:
        projected, streams = self._project(joined), self._config.streams
        if streams is None:
            return self._mixer_read(torch.zeros_like(projected), projected)
        values = projected.unflatten(0, (-1, streams.count))
        return self._mixer_read(
            HyperState(values, values.new_zeros(len(values), 1, streams.count)), values.new_zeros(values[:, 0].shape)
        )

    def follow(self, packet: Packet, states: torch.Tensor, sequencer: Sequencer) -> None:
        """Keep up with the model. That takes keys and values alone, so neither attention nor the experts run."""

        def remember(states: torch.Tensor, span: Span) -> torch.Tensor:
            embedded, done = self._expand(packet.head_embeddings[: len(states)]), 0

            def join(own: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
                nonlocal done
                done += len(own)
                return self._backend.join_states(embedded[done - len(own) : done], own, self._joining, start)

            self._attention.remember(self._first_read(span.carry(self._state, join, states))[1], span)
            return states[:, :0]

        phases.begin("draft head")
        sequencer.apply(remember, states, 0)

    def logits(self, packet: Packet, sequencer: Sequencer) -> torch.Tensor:
        """After one token that the model has not read. The head's own state stands in for the model's until it has."""
        ring = self._joining.ring
        joined = self._backend.join_states(self._expand(packet.embeddings), None, self._joining, packet.start)
        residual, x = self._first_read(joined)
        residual, x = self._expert_read(residual, self._attention(x, sequencer))
        residual, x = self._output_read(residual, self._experts(x, sequencer))
        ring.index_copy_(0, packet.start.long() % len(ring), carried_state(residual, x))
        return self._output(x)
