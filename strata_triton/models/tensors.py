"""Find a model's tensors in its file, in merged or separate form, and check them before any is loaded."""

from __future__ import annotations

from dataclasses import dataclass

from ..ggml_types import GgmlType
from ..kernels.formats.layouts import SUPPORTED
from ..kernels.matrices import Bytes
from ..kernels.quant_tensor import as_matrices
from ..modelfile import ModelFile
from .config import Config


@dataclass(frozen=True, eq=False)
class FileTensor:
    kind: GgmlType
    columns: int
    data: Bytes  # [matrices, rows, row bytes]


@dataclass(frozen=True)
class LayerTensors:
    attention_norm: FileTensor
    projections: list[FileTensor]  # queries, keys, values
    head_norms: list[FileTensor]  # queries, keys; or none
    attention_output: FileTensor
    expert_norm: FileTensor
    router: FileTensor
    experts: list[FileTensor]  # gate, up, down


@dataclass(frozen=True)
class ModelTensors:
    embedding: FileTensor
    layers: list[LayerTensors]
    output_norm: FileTensor
    output: FileTensor | None  # None when it is tied to the embedding
    every: list[FileTensor]


class _Finder:
    def __init__(self, file: ModelFile) -> None:
        self._file, self.unused = file, dict(file.tensors)
        self.found: list[FileTensor] = []

    def has(self, stem: str) -> bool:
        return f"{stem}.weight" in self.unused

    def one(self, stem: str, *shape: int) -> FileTensor:
        name, error = f"{stem}.weight", self._file.metadata.error
        if (tensor := self.unused.pop(name, None)) is None:
            raise error(f"tensor {name!r} is missing; download or convert the model again")
        if tensor.kind.name not in SUPPORTED:
            kind = f"{tensor.kind.name} ({tensor.kind.number})"
            raise error(f"tensor {name!r} has the unsupported type {kind}; use another quantization")
        # Writers differ on whether leading dimensions of 1 are kept.
        if (1,) * (4 - len(tensor.shape)) + tensor.shape != (1,) * (4 - len(shape)) + shape:
            raise error(f"tensor {name!r} is {list(tensor.shape)}, but its keys imply {list(shape)}; convert it again")
        self.found.append(FileTensor(tensor.kind, shape[-1], as_matrices(tensor.data, tensor.kind, shape)))
        return self.found[-1]

    def stacked(self, merged: str, rows: dict[str, int], columns: int, *count: int) -> list[FileTensor]:
        """Parts that a file may hold by themselves, or as the rows of one tensor."""
        if not self.has(merged):
            return [self.one(stem, *count, height, columns) for stem, height in rows.items()]
        whole, parts, start = self.one(merged, *count, sum(rows.values()), columns), [], 0
        for height in rows.values():
            parts.append(FileTensor(whole.kind, columns, whole.data[:, start : start + height]))
            start += height
        return parts


def find_tensors(file: ModelFile, config: Config) -> ModelTensors:
    finder = _Finder(file)
    embedding = finder.one("token_embd", config.vocabulary, config.width)
    layers = [_layer(finder, config, f"blk.{index}.") for index in range(config.layers)]
    output_norm = finder.one("output_norm", config.width)
    output = finder.one("output", config.vocabulary, config.width) if finder.has("output") else None
    # A bias or a shared expert that was passed over would give wrong text without a word.
    if extra := [name for name in finder.unused if name.startswith(("blk.", "output", "rope_"))]:
        raise file.metadata.error(f"tensor {extra[0]!r} belongs to a variant of the model that is not supported")
    return ModelTensors(embedding, layers, output_norm, output, finder.found)


def _layer(finder: _Finder, config: Config, block: str) -> LayerTensors:
    width, size, inner, experts = config.width, config.head_size, config.expert_width, config.experts
    heads = {f"{block}attn_q": config.heads, f"{block}attn_k": config.kv_heads, f"{block}attn_v": config.kv_heads}
    return LayerTensors(
        attention_norm=finder.one(f"{block}attn_norm", width),
        projections=finder.stacked(f"{block}attn_qkv", {stem: count * size for stem, count in heads.items()}, width),
        head_norms=[finder.one(f"{block}attn_{part}_norm", size) for part in "qk" if config.head_norms],
        attention_output=finder.one(f"{block}attn_output", width, config.heads * size),
        expert_norm=finder.one(f"{block}ffn_norm", width),
        router=finder.one(f"{block}ffn_gate_inp", experts, width),
        experts=_experts(finder, block, experts, width, inner),
    )


def _experts(finder: _Finder, block: str, experts: int, width: int, inner: int) -> list[FileTensor]:
    gate_and_up = {f"{block}ffn_gate_exps": inner, f"{block}ffn_up_exps": inner}
    return [
        *finder.stacked(f"{block}ffn_gate_up_exps", gate_and_up, width, experts),
        finder.one(f"{block}ffn_down_exps", experts, width, inner),
    ]


def expert_products(file: ModelFile) -> tuple[list[tuple[tuple[str, ...], int, int]], int, int]:
    """The types, rows and columns of each layer's gate/up and down; the experts; and how many a token uses.

    All architectures name these alike, so any will do.
    """
    keys, finder = file.metadata, _Finder(file)
    prefix = keys.text("general.architecture")
    products: list[tuple[tuple[str, ...], int, int]] = []
    experts = 0
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_down_exps.weight") and len(tensor.shape) == 3:
            block, (experts, width, inner) = name.removesuffix("ffn_down_exps.weight"), tensor.shape
            gate, up, down = _experts(finder, block, experts, width, inner)
            products += [((gate.kind.name, up.kind.name), inner, width), ((down.kind.name,), width, inner)]
    if not products:
        raise keys.error("it has no routed experts; name a mixture-of-experts model")
    return products, experts, keys.integer(f"{prefix}.expert_used_count", most=experts)
