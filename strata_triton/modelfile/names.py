"""Which files make up a model, judged by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_COMPANION = re.compile(r"^mtp-|mmproj|^imatrix|imatrix\.gguf$|^\.", re.IGNORECASE)  # GGUF files that are no models
_QUANTIZATION = re.compile(
    r"(?<![^-._/])(UD-)?([IT]?Q[0-9]_\w+|B?F16|F32|(MX|NV)FP4\w*|FP?8\w*)(?![^-./])", re.IGNORECASE
)


def shard_names(name: str) -> list[str]:
    """All the shards that `name` is one of, in order; or just `name`."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{index:05}-of-{match[3]}{match[4]}" for index in range(1, int(match[3]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """One name for each model: its first shard that is there."""
    files = sorted(name for name in names if name.lower().endswith(".gguf"))
    files = [name for name in files if not _COMPANION.search(PurePosixPath(name).name)] or files
    models: dict[str, str] = {}
    for name in files:
        models.setdefault(_SHARD.sub(r"\1 of \3", name), name)
    return list(models.values())


def is_head(name: str) -> bool:
    """Return whether a file is named as an MTP head of its own is."""
    return PurePosixPath(name).name.lower().startswith("mtp-")


def heads_among(names: Iterable[str]) -> list[str]:
    """Return one name for each MTP head: its first shard that is there."""
    return models_among(filter(is_head, names))


def preferring_shared(heads: list[str]) -> list[str]:
    """Leave out each head that also comes as `shared`, which borrows the model's embedding and output."""
    with_twins = {head.replace("-shared", "") for head in heads if "-shared" in head}
    return [head for head in heads if head not in with_twins]


def with_quantization(models: list[str], quantization: str) -> list[str]:
    """The models of that name. Q4_K does not mean Q4_K_M, and UD-IQ4_XS yields to a plain IQ4_XS."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(quantization)}($|[-./])", re.IGNORECASE)
    found = [name for name in models if pattern.search(name)]
    return [name for name in found if f"ud-{quantization}".lower() not in name.lower()] or found


def tag_of(model: str, models: list[str]) -> str:
    """Return a short name that picks this model alone: its quantization, else more and more of its file's name."""
    stem = _SHARD.sub(r"\1.gguf", PurePosixPath(model).name)[: -len(".gguf")]
    words = stem.split("-")
    quantizations = [match[0] for match in _QUANTIZATION.finditer(model)]
    endings = ["-".join(words[first:]) for first in reversed(range(len(words)))]
    return next((tag for tag in quantizations + endings if with_quantization(models, tag) == [model]), model)
