"""`strata-triton inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..support.sizes import size_text
from .arguments import Json, ModelName

if TYPE_CHECKING:
    from ..modelfile import ModelFile

_LONGEST_LIST = 128
_SUMMARY_KEYS = {
    "layers": "block_count",
    "dense_layers": "leading_dense_block_count",
    "loop_passes": "loop.count",
    "width": "embedding_length",
    "experts": "expert_count",
    "experts_used": "expert_used_count",
    "window": "attention.sliding_window",
    "context": "context_length",
}


def inspect(
    model: ModelName,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor too.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a GGUF model without loading it."""
    from ..modelfile import open_model

    report = _report(open_model(model))
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name in ("name", "architecture", *_SUMMARY_KEYS, "vocabulary"):
        if report[name] is not None:
            print(f"{name.replace('_', ' '):14}{report[name]}")
    print(f"{'parameters':14}{report['parameters']:,}")
    experts = f", of which experts {size_text(report['expert_bytes'])}" if report["expert_bytes"] else ""
    print(f"{'size':14}{size_text(report['bytes'])}{experts}")
    print(f"{'files':14}{', '.join(report['files'])}\n")
    for name, used in report["types"].items():
        print(f"{name:14}{used['tensors']:5} tensors {size_text(used['bytes']):>12}")
    for tensor in report["tensors"] if tensors else ():
        print(f"{tensor['name']:40} {tensor['type']:8} {tensor['shape']}")


def _plain(value: Any) -> Any:
    """As strict JSON, with vocabularies and the like cut down to their length."""
    import numpy as np

    if isinstance(value, list | np.ndarray):
        if len(value) > _LONGEST_LIST:
            return {"length": len(value)}
        return [_plain(item) for item in (value if isinstance(value, list) else value.tolist())]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _report(file: ModelFile) -> dict[str, Any]:
    keys = {key: _plain(value) for key, value in file.metadata.values.items()}
    architecture, tokens = keys.get("general.architecture"), file.metadata.texts("tokenizer.ggml.tokens", [])
    counts, sizes = Counter(tensor.kind.name for tensor in file.tensors.values()), Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.kind.name] += tensor.data.size
    return {
        "name": keys.get("general.name"),
        "architecture": architecture,
        **{name: keys.get(f"{architecture}.{key}") for name, key in _SUMMARY_KEYS.items()},
        "vocabulary": len(tokens),
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
        "bytes": sizes.total(),
        "expert_bytes": sum(tensor.data.size for name, tensor in file.tensors.items() if "_exps" in name),
        "files": [str(path) for path in file.paths],
        "types": {name: {"tensors": counts[name], "bytes": size} for name, size in sizes.most_common()},
        "metadata": keys,
        "tensors": [{"name": name, "type": t.kind.name, "shape": list(t.shape)} for name, t in file.tensors.items()],
    }
