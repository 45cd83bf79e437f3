"""The multi-token prediction (MTP) head: one more block, fed a token and the model's features before that token."""

from __future__ import annotations

import abc
import re
from typing import Any

import numpy as np
import torch

from ..device import phases
from ..kernels.hybrids import Joining, ring_slots
from ..modelfile import ModelFile
from .base import Block, CausalLM, DraftHead
from .batch import ForwardBatch, State, concatenated
from .cache import Cache, CacheFormat, CacheSpec
from .finder import FileTensor, TensorFinder
from .layers.attention import Attention
from .layers.hyper import HyperConnection
from .layers.linear import Embedding, Linear
from .layers.norm import AddNorm

# The head is run by the model's values of these keys, so its own must not differ.
_SHARED_KEYS = (
    "embedding_length", "expert_count", "expert_used_count", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "attention.head_count", "attention.head_count_kv", "attention.key_length",
    "attention.layer_norm_rms_epsilon", "rope.dimension_count", "rope.freq_base", "hyper_connection.count",
    "hyper_connection.low_rank", "attention.indexer.head_count", "attention.indexer.key_length",
    "attention.indexer.top_k",
)  # fmt: skip


class MtpHead(DraftHead):
    """An architecture's subclass adds the block and the final norm, and says how they meet its residual."""

    attention_norm: AddNorm | HyperConnection  # the block's
    attention: Attention  # likewise
    final_norm: AddNorm | HyperConnection
    blocks: list[Block]

    def __init__(self, model: CausalLM, file: ModelFile, embedding: Embedding, output: Linear, streams: int) -> None:
        """The head borrows the model's `embedding` and `output`, unless its file has others."""
        _check_fit(model, file)
        self.file, self.finder, self._config = file, TensorFinder(file), model.config
        self.prefix, width = f"blk.{model.config.layers}.nextn.", model.config.width
        self._columns = streams * width

        def find_table(name: str, name_in_own_file: str) -> FileTensor | None:
            stems = [self.prefix + name] if file is model.file else [self.prefix + name, name_in_own_file]
            stem = next(filter(self.finder.has, stems), None)
            return self.finder.matrix(stem, model.config.vocabulary, width) if stem else None

        self.embedding = Embedding(table) if (table := find_table("embed_tokens", "token_embd")) else embedding
        self.output = Linear(table) if (table := find_table("shared_head_head", "output")) else output
        self.tensors = [
            self.finder.one(f"{self.prefix}enorm", width),
            self.finder.one(f"{self.prefix}hnorm", self._columns),
        ]
        self.projection = Linear(self.finder.matrix(f"{self.prefix}eh_proj", width, 2 * width))

    def refuse_unused(self) -> None:
        """A subclass calls this once it has found all its tensors."""
        block = f"blk.{self._config.layers}."
        self.finder.skip(f"{block}indexer.")
        self.finder.refuse_unused("the MTP head", block)

    @abc.abstractmethod
    def first_state(self, projected: torch.Tensor) -> State[Any]:
        """Make the block's input from the projection's output, which has a row for each token and residual stream."""

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        return CacheSpec(states=[(ring_slots(1), self._columns)])  # the latest features, by position

    def load(self, context: int) -> None:
        norms = [self.backend.load_floats(tensor).view(-1, self._config.width) for tensor in self.tensors]
        self._norms = torch.cat(norms)

    def _joining(self, cache: Cache) -> Joining:
        return Joining(self._norms, self._config.epsilon, cache[self].states[0])

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[Any]:
        embedded = self.embedding.forward(batch)
        joined = self.backend.kernels.join_states(embedded, None, self._joining(cache), batch.inputs.sequences)
        return self.first_state(self.projection.forward(joined))

    def norm(self, state: State[Any], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        """The head's own features stand in for the model's, until the model has run this token."""
        hidden = self.final_norm.forward(state, state.take_pending().wait(), batch)
        # Joining puts them into the ring. Its result is not needed.
        features, joining = self.features(state, hidden), self._joining(cache)
        self.backend.kernels.join_states(hidden, features, joining, batch.inputs.sequences)
        return hidden

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)

    def follow(self, features: torch.Tensor, batch: ForwardBatch, cache: Cache) -> None:
        phases.begin("draft head")
        batch.unpadded(self._write_kv, 0)(features, batch, cache)

    def _write_kv(self, features: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        """Later drafts need only keys and values, so neither attention nor the experts run. It returns no columns."""
        embedded, joined = self.embedding.forward(batch), []
        for rows, sequences in batch.between_snapshots(features, cache[self]):
            joined.append(
                self.backend.kernels.join_states(embedded[: len(rows)], rows, self._joining(cache), sequences)
            )
            embedded = embedded[len(rows) :]
        state = self.first_state(self.projection.forward(concatenated(joined), batch.chunk))
        x = self.attention_norm.forward(state, state.take_pending().wait(), batch)
        self.attention.write_kv(x, batch, cache)
        return features[:, :0]


def _largest(value: Any) -> Any:
    """One file may list a size for each layer, where the other gives it once."""
    return max(value.tolist(), default=None) if isinstance(value, np.ndarray) else value


def _check_fit(model: CausalLM, file: ModelFile) -> None:
    ours, theirs = model.file.metadata, file.metadata
    architecture, layers = ours.text("general.architecture"), model.config.layers
    blocks = [int(found[1]) for name in file.tensors if (found := re.fullmatch(r"blk\.(\d{1,9})\.nextn\..*", name))]
    if not blocks:
        raise theirs.error("it holds no MTP head; give draft the path of a GGUF that does, or use draft 'ngram'")

    def refuse(difference: str) -> None:
        raise theirs.error(f"this MTP head does not fit the model: {difference}; use the head of {ours.path.name}")

    if (other := theirs.text("general.architecture")) != architecture:
        refuse(f"it is for {other}, not {architecture}")
    if min(blocks) != layers:
        refuse(f"it follows {min(blocks)} layers, not {layers}")
    for key in (f"{architecture}.{name}" for name in _SHARED_KEYS):
        if key in ours.values and key in theirs.values and _largest(ours.values[key]) != _largest(theirs.values[key]):
            refuse(f"its {key} is {theirs.values[key]}, not {ours.values[key]}")
    if theirs.texts("tokenizer.ggml.tokens", []) not in ([], ours.texts("tokenizer.ggml.tokens", [])):
        refuse("it has another vocabulary")
