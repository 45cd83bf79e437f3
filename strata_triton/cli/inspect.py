"""`strata-triton inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..options import Filters
from ..support.quoting import printable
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
    """Describe a GGUF model and say whether it will run. Of one on the hub, only the headers are read."""
    from ..modelfile import open_headers

    file = open_headers(model)
    from ..tools.verdict import verdict

    report = _report(file) | verdict(file)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, text in _summary(report).items():
        print(f"{name.replace('_', ' '):14}{printable(text)}")
    print()
    for name, used in report["types"].items():
        print(f"{name:14}{used['tensors']:5} tensors {size_text(used['bytes']):>12}")
    for tensor in report["tensors"] if tensors else ():
        print(f"{printable(tensor['name']):40} {tensor['type']:8} {tensor['shape']}")


def _summary(report: dict[str, Any]) -> dict[str, str]:
    facts = "name", "architecture", *_SUMMARY_KEYS, "vocabulary"
    experts = f", of which experts {size_text(report['expert_bytes'])}" if report["expert_bytes"] else ""
    source = "from the file" if report["sampling_is_the_files"] else "the file names none"
    template = "none, so it only continues a text; --chat-template gives it one"
    if report["chat_template"]:
        template = f"{len(report['chat_template']):,} characters; replies are read as {report['reply_format']}"
    rows = {name: str(report[name]) for name in facts if report[name] is not None} | {
        "parameters": f"{report['parameters']:,}",
        "size": size_text(report["bytes"]) + experts,
        "files": ", ".join(report["files"]),
        "sampling": f"{Filters(**report['sampling']).summary()} ({source})",
        "template": template,
    }
    if not report["runs"]:
        return rows | {"runs": f"no: {report['problem']}"}
    return rows | {"draft_head": report["draft_head"] or "none", "runs": "yes; `plan` says whether it fits a machine"}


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
