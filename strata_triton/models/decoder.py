"""The decoder: a mixer, then experts, in every layer."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import torch

from ..device import phases
from ..kernels.heads import RopeTable
from ..kernels.paths import in_pieces
from .config import Config
from .head import DraftHead
from .layers import Linear, MixtureOfExperts, RoutedExperts, Target, in_turn
from .lookup import Packet
from .memory import Memory, Sequencer, Span
from .mixers import Attention, DeltaNet
from .residual import AddNorm, HyperConnection, NgramEmbedding, carried_state, empty_residual, reader
from .tensors import AttentionTensors, DeltaTensors, ModelTensors, ReadTensors


class Decoder:
    def __init__(
        self, target: Target, config: Config, tensors: ModelTensors, experts: Sequence[RoutedExperts], memory: Memory
    ) -> None:
        self._backend, self._config, self._embedding = target.backend, config, tensors.embedding
        rope_table = RopeTable.build(
            memory.context, config.rope_dimensions, config.rope_base, config.interleaved_rope, target.device
        )

        def read(own: ReadTensors, scale: float = config.residual_scale) -> AddNorm | HyperConnection:
            return reader(target, config, own, scale)

        def mixer(own: AttentionTensors | DeltaTensors, index: int) -> Attention | DeltaNet:
            if isinstance(own, DeltaTensors):
                return DeltaNet(target, config, own, index, memory)
            return Attention(target, config, own, index, memory, rope_table)

        self._layers = [
            (
                read(layer.mixer_read) if index else read(layer.mixer_read, config.embedding_scale),
                mixer(layer.mixer, index),
                read(layer.expert_read),
                MixtureOfExperts(target, config, layer, routed),
            )
            for index, (layer, routed) in enumerate(zip(tensors.layers, experts[: config.layers], strict=True))
        ]
        self._ngrams = {}
        if config.ngrams and tensors.ngrams:
            self._ngrams[config.ngrams.layer] = NgramEmbedding(target, config, tensors.ngrams, memory)
        self._output_read, self._output = read(tensors.output_read), Linear(target, tensors.output)
        self.head = None
        if head := tensors.head:
            output = self._output if head.output is tensors.output else Linear(target, head.output)
            self.head = DraftHead(target, config, head, experts[-1], memory, rope_table, output)

    def hidden(self, packet: Packet, sequencer: Sequencer, pieces: Sequence[tuple[Packet, Span]] = ()) -> torch.Tensor:
        """Read tokens into the memory, and return their final states.

        If they are also given in `pieces`, those take turns at each layer's experts.
        """
        if pieces:
            with in_pieces(len(packet.embeddings)):
                ends = in_turn(*(self._through_layers(*piece) for piece in pieces))
            x, carried = (torch.cat(parts) for parts in zip(*ends, strict=True))
        else:
            ((x, carried),) = in_turn(self._through_layers(packet, sequencer))
        if self.head:
            self.head.follow(packet, carried, sequencer)
        return x

    def _through_layers(
        self, packet: Packet, sequencer: Sequencer
    ) -> Generator[None, None, tuple[torch.Tensor, torch.Tensor]]:
        """Returns the final states, and what a draft head takes."""
        phases.begin("embedding")
        x = self._backend.expand(packet.embeddings, self._embedding.kind, self._embedding.columns)
        residual = empty_residual(self._config, x)
        for index, (mixer_read, mixer, expert_read, experts) in enumerate(self._layers):
            if index in self._ngrams:
                self._ngrams[index](residual, x, packet.ngrams, sequencer)
            residual, x = mixer_read(residual, x)
            residual, x = expert_read(residual, mixer(x, sequencer))
            phases.begin("router")
            x = yield from experts.steps(x, sequencer)
        residual, x = self._output_read(residual, x)
        return x, carried_state(residual, x) if self.head else x[:0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self._output(hidden)
        return logits if self._config.logit_divisor == 1 else logits.div_(self._config.logit_divisor)
