"""A model as a whole: its shards, mapped read-only, or their headers alone while they are still on the hub."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..support.errors import ArgumentError, ModelFileError
from ..support.files import is_path, user_path
from ..support.ggml_types import GgmlType
from . import hub
from .header import Header, fetch_header, parse_header
from .metadata import Metadata
from .names import heads_among, models_among, shard_names
from .reading import AbsentFile, OpenFile

_SAMPLE_BYTES = 256  # of each tensor, in a fingerprint
_FAULT_BYTES = 64 << 10  # that Linux maps around a touched page


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@dataclass(frozen=True, eq=False)
class MappedTensor:
    kind: GgmlType
    shape: tuple[int, ...]  # in torch order
    data: NDArray[np.uint8]  # flat; it keeps its file mapped
    mapping: mmap.mmap | bytes | None
    offset: int
    file: OpenFile

    def expect_scattered_reads(self) -> None:
        """Turn read-ahead off: the system would otherwise read far ahead of every row."""
        self._advise("MADV_RANDOM", [0], self.data.size)

    def prefetch(self, rows: Iterable[int]) -> None:
        """Have the system read these rows of a matrix, all at once."""
        size = self.data.size // self.shape[0]
        self._advise("MADV_WILLNEED", [row * size for row in rows], size)

    def release_pages(self, part: NDArray[np.uint8] | None = None) -> None:
        """Unmap the pages, so that they no longer count as this process's memory. A later read maps them again."""
        if sys.platform == "linux" and isinstance(self.mapping, mmap.mmap):
            released, base = self.data if part is None else part, self.data.ctypes.data - self.offset
            first = max(released.ctypes.data // _FAULT_BYTES * _FAULT_BYTES, base)
            end = min(released.ctypes.data + released.size + _FAULT_BYTES, base + len(self.mapping))
            if base <= released.ctypes.data < end:  # through the C library, since mmap's own method holds the GIL
                _c_library().madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)

    def _advise(self, advice: str, starts: list[int], size: int) -> None:
        if isinstance(self.mapping, mmap.mmap) and hasattr(mmap, advice):  # Windows takes none
            with contextlib.suppress(OSError):
                for start in starts:
                    lead = (self.offset + start) % mmap.PAGESIZE
                    self.mapping.madvise(getattr(mmap, advice), self.offset + start - lead, lead + size)


@dataclass(frozen=True, eq=False)
class ModelFile:
    shards: list[OpenFile]
    metadata: Metadata
    tensors: dict[str, MappedTensor]

    @property
    def paths(self) -> list[Path]:
        return [shard.path for shard in self.shards]

    @property
    def is_downloaded(self) -> bool:
        """If not, its tensors have their types and shapes, but only zeros for bytes."""
        return not any(isinstance(shard, AbsentFile) for shard in self.shards)

    def fingerprint(self, with_weights: bool = True) -> bytes:
        """Return bytes that tell models apart. With weights, each tensor gives a sample, so a fine-tune differs too."""
        prefix = self.metadata.text("general.architecture") + "."
        parts = [repr(sorted(item for item in self.metadata.values.items() if item[0].startswith(prefix))).encode()]
        for name, tensor in sorted(self.tensors.items()):
            parts.append(repr((name, tensor.shape, tensor.kind.name)).encode())
            if with_weights:
                parts.append(tensor.data[len(tensor.data) // 2 :][:_SAMPLE_BYTES].tobytes())
        return b"".join(parts)

    def check(self) -> None:
        """Raise if a shard has changed on disk. Call it before mapped bytes are used."""
        for shard in self.shards:
            shard.check()


class _Shard(NamedTuple):
    data: mmap.mmap | bytes | None  # None if it has not been downloaded
    header: Header
    file: OpenFile


def open_model(
    model: str | os.PathLike[str], head: bool = False, check: Callable[[ModelFile], object] | None = None
) -> ModelFile:
    """Open a GGUF path (any shard), a folder that holds one model, or hf:owner/repo[:quant].

    With `head`, a repository or a folder stands for its MTP head. Before a download, `check` gets the headers.
    """
    if not is_path(model):
        raise ArgumentError(f"the model must be a GGUF file, a folder or hf:owner/repo[:quant], not {model!r}")
    with _reported(model):
        if not hub.is_hub_name(model):
            return _open_shards(_local_file(user_path(model), head), _map, Path.exists)
        files = hub.Repository(str(model)).picked(head)
        if check and not all(file.is_cached for file in files):
            check(open_on_hub(files))
        return _open_shards(hub.download(files)[0], _map, Path.exists)


def open_headers(model: str | os.PathLike[str], head: bool = False) -> ModelFile:
    """Open a model as `open_model` does, but download nothing besides its headers."""
    if not hub.is_hub_name(model):
        return open_model(model, head)
    return open_on_hub(hub.Repository(str(model)).picked(head))


def open_on_hub(files: Sequence[hub.HubFile]) -> ModelFile:
    """Open a model's shards in the cache if all are there, and else read their headers by ranged requests."""
    by_path = {Path(f"hf:{file.repo}/{file.name}"): file for file in files}

    def fetch(path: Path) -> _Shard:
        file = by_path[path]
        header = fetch_header(functools.partial(hub.read_range, file), file.size, path)
        return _Shard(None, header, AbsentFile(path, file.size))

    with _reported(files[0].name):
        if all(file.path.exists() for file in files):
            return _open_shards(files[0].path, _map, Path.exists)
        return _open_shards(next(iter(by_path)), fetch, by_path.__contains__)


@contextlib.contextmanager
def _reported(model: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"cannot read {error.filename or model}: {error.strerror or error}") from error


def _local_file(path: Path, head: bool) -> Path:
    if not path.exists():
        raise ModelFileError(f"{path} does not exist; name a GGUF file, its folder, or hf:owner/repo[:quant]")
    if not path.is_dir():
        return path
    files = [entry.name for entry in path.iterdir() if not entry.is_dir()]
    heads = heads_among(files) if head else []
    models = heads or models_among(files)
    if len(models) > 1:
        kind = "MTP heads" if heads else "models"
        raise ModelFileError(f"{path} holds several {kind}; name one of them: {', '.join(models)}")
    if models:
        return path / models[0]
    if (path / "config.json").exists():
        raise ModelFileError(f"{path} is a Hugging Face checkpoint; make a GGUF of it with `strata-triton convert`")
    raise ModelFileError(f"{path} holds no .gguf file; name the model's file or its own folder")


def _map(path: Path) -> _Shard:
    if not path.is_file():  # opening a pipe would wait for ever
        raise ModelFileError(f"{path} is not a regular file, so it cannot be mapped; save the model to a disk")
    file = OpenFile(path)
    data = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) if file.size else b""
    return _Shard(data, parse_header(data, path), file)


def _open_shards(named: Path, open_shard: Callable[[Path], _Shard], exists: Callable[[Path], bool]) -> ModelFile:
    opened = {named: open_shard(named)}
    count = Metadata(named, opened[named].header.metadata).integer("split.count", 1, least=0)
    paths = [named.with_name(name) for name in shard_names(named.name)] if count > 1 else [named]
    if count > 1 and len(paths) != count:
        raise ModelFileError(
            f"{named} is one shard of {count}, but its name does not say so; keep all the shards "
            f"in one folder under their own names, such as NAME-00001-of-{count:05}.gguf"
        )
    if missing := [path.name for path in paths if not exists(path)]:
        raise ModelFileError(f"{named}: missing shard {', '.join(missing[:8])}; put all {count} in the same folder")

    tensors: dict[str, MappedTensor] = {}
    for index, path in enumerate(paths):
        data, header, file = opened[path] = opened.get(path) or open_shard(path)
        if count > 1 and Metadata(path, header.metadata).integer("split.no", index, least=0) != index:
            raise ModelFileError(f"{path} is not shard {index + 1}, as its name says; download it again")
        for info in header.tensors:
            if info.name in tensors:
                raise Metadata(path, {}).error(f"tensor {info.name!r} appears twice; download the model again")
            if data is None:
                raw = np.broadcast_to(np.uint8(0), info.size)  # it takes no memory
            else:
                raw = np.frombuffer(data, np.uint8, info.size, info.offset)
            tensors[info.name] = MappedTensor(info.kind, info.shape, raw, data, info.offset, file)
    metadata = Metadata(paths[0], opened[paths[0]].header.metadata)
    if count > 1 and (expected := metadata.integer("split.tensors.count", len(tensors), least=0)) != len(tensors):
        raise metadata.error(
            f"its shards hold {len(tensors)} tensors, not {expected}; download them all from one place"
        )
    return ModelFile([opened[path].file for path in paths], metadata, tensors)
