"""What the runtime asks of an architecture."""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from typing import Any

import torch

from ..modelfile import ModelFile
from .batch import ForwardBatch, State
from .cache import Cache
from .config import Config
from .finder import TensorFinder
from .layers.base import Layer
from .layers.linear import Embedding, Linear
from .layers.moe import MoE


class Block(Layer, abc.ABC):
    """One transformer block. A model's blocks run in order, and hand a `State` on."""

    @abc.abstractmethod
    def forward(self, state: State[Any], batch: ForwardBatch, cache: Cache) -> None:
        """Wait for the state's pending branch, and leave this block's last branch in its place."""


class Decoder(Layer, abc.ABC):
    """The stages of a forward pass. The runner calls them, and chooses the order in which blocks meet batches."""

    blocks: Sequence[Block]

    @abc.abstractmethod
    def embed(self, batch: ForwardBatch, cache: Cache) -> State[Any]:
        """Make the first block's input."""

    @abc.abstractmethod
    def norm(self, state: State[Any], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        """Turn the last block's state into the final hidden states, [tokens, width]."""

    @abc.abstractmethod
    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        """Compute the logits of some final hidden states. `chunk` is a decode step's."""

    @property
    def moe_visits(self) -> list[MoE]:
        """The layers that a forward pass submits routes to, in that order. A looped one comes once for each pass."""
        return [layer for block in self.blocks for layer in block.walk() if isinstance(layer, MoE)]


class DraftHead(Decoder):
    """A small decoder that guesses the token after the next. Its own pass takes one token of each sequence."""

    file: ModelFile
    embedding: Embedding
    output: Linear

    @abc.abstractmethod
    def features(self, state: State[Any], hidden: torch.Tensor) -> torch.Tensor:
        """Pick what the head reads of the model's last state and final hidden states, as [tokens, columns]."""

    @abc.abstractmethod
    def follow(self, features: torch.Tensor, batch: ForwardBatch, cache: Cache) -> None:
        """Bring the head's cache up to date with a batch that the model has just run."""


class CausalLM(Decoder):
    """An architecture. Its constructor finds the tensors, and allocates nothing."""

    config: Config
    draft_head: DraftHead | None = None
    file_has_draft_head = False

    def __init__(self, finder: TensorFinder) -> None:
        self.file = finder.file

    def read_draft_head(self, file: ModelFile) -> DraftHead:
        """Find the MTP head in a file, which may be the model's own, and check that it fits."""
        keys = self.file.metadata
        raise keys.error(f"a {keys.text('general.architecture')} model takes no MTP head; use draft 'ngram'")

    def with_draft_head(self, head: DraftHead | None) -> CausalLM:
        """Return a model that shares this one's layers, and has that head."""
        model = copy.copy(self)
        model.draft_head = head
        return model

    @property
    def moe_layers(self) -> list[MoE]:
        """The layers that have routed experts, by their number. A draft head's come last."""
        return sorted((layer for layer in self.walk() if isinstance(layer, MoE)), key=lambda layer: layer.number)
