"""Find a multi-token prediction head, in the model's file or in one of its own, and check that it fits the model."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from ..modelfile import ModelFile
from .config import Config
from .finder import FileTensor, Finder
from .qwen4exp import read_indexer
from .tensors import HeadTensors, ModelTensors, find_layer, find_read

# The keys that the head is run by. The model's values are taken, so its own must not differ.
_SHARED_KEYS = (
    "embedding_length", "expert_count", "expert_used_count", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "attention.head_count", "attention.head_count_kv", "attention.key_length",
    "attention.layer_norm_rms_epsilon", "rope.dimension_count", "rope.freq_base", "hyper_connection.count",
    "hyper_connection.low_rank", "attention.indexer.head_count", "attention.indexer.key_length",
    "attention.indexer.top_k",
)  # fmt: skip


def with_head(model: ModelFile, config: Config, tensors: ModelTensors, file: ModelFile) -> tuple[Config, ModelTensors]:
    """`file` holds the head, and may be the model's own."""
    _check_fit(model, config, file)
    config, finder = replace(config, has_head=True), Finder(file)
    if config.streams and (own := read_indexer(file.metadata, config)) and config.layers in own.ratios:
        ratios = (config.indexer.ratios if config.indexer else {}) | {config.layers: own.ratios[config.layers]}
        config = replace(config, indexer=replace(own, ratios=ratios))
    block, width = f"blk.{config.layers}.", config.width

    def table(*stems: str) -> FileTensor | None:
        """Of the first name, or in a file of its own also of the others."""
        present = [stem for stem in stems[: 1 if file is model else None] if finder.has(stem)]
        return finder.one(present[0], config.vocabulary, width) if present else None

    embedding = table(f"{block}nextn.embed_tokens", "token_embd") or tensors.embedding
    finder.found.clear()  # that one stays in the file
    output = table(f"{block}nextn.shared_head_head", "output") or tensors.output
    states = width * (config.streams.count if config.streams else 1)
    norms = [finder.one(f"{block}nextn.enorm", width), finder.one(f"{block}nextn.hnorm", states)]
    projection, layer = finder.one(f"{block}nextn.eh_proj", width, 2 * width), find_layer(finder, config, config.layers)
    norm = f"{block}nextn.shared_head_norm"
    if config.streams or finder.has(norm):
        read = find_read(finder, config, norm, f"{block}nextn.hc_head", injects=False)
    else:
        read = tensors.output_read
    finder.pass_over(f"{block}indexer.")
    if extra := [name for name in finder.unused if name.startswith(block)]:
        raise file.metadata.error(f"tensor {extra[0]!r} belongs to a variant of the MTP head that is not supported")
    return config, replace(
        tensors, head=HeadTensors(file, embedding, norms, projection, layer, read, output, finder.found)
    )


def _check_fit(model: ModelFile, config: Config, file: ModelFile) -> None:
    ours, theirs = model.metadata, file.metadata
    architecture = ours.text("general.architecture")
    if not config.delta:
        raise ours.error(f"a {architecture} model takes no MTP head; use draft 'ngram'")
    blocks = [int(found[1]) for name in file.tensors if (found := re.fullmatch(r"blk\.(\d{1,9})\.nextn\..*", name))]
    if not blocks:
        raise theirs.error("it holds no MTP head; give draft the path of a GGUF that does, or use draft 'ngram'")

    def refuse(difference: str) -> None:
        raise theirs.error(f"this MTP head does not fit the model: {difference}; use the head of {ours.path.name}")

    if (other := theirs.text("general.architecture")) != architecture:
        refuse(f"it is for {other}, not {architecture}")
    if min(blocks) != config.layers:
        refuse(f"it follows {min(blocks)} layers, not {config.layers}")
    for key in (f"{architecture}.{name}" for name in _SHARED_KEYS):
        if key in ours.values and key in theirs.values and not np.array_equal(ours.values[key], theirs.values[key]):
            refuse(f"its {key} is {theirs.values[key]}, not {ours.values[key]}")
    if theirs.texts("tokenizer.ggml.tokens", []) not in ([], ours.texts("tokenizer.ggml.tokens", [])):
        refuse("it has another vocabulary")
