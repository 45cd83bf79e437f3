"""Parse one GGUF file's header. Every count is checked against the bytes left before it is believed."""

from __future__ import annotations

import itertools
import mmap
import reprlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import ModelFileError
from ..support.ggml_types import BY_NUMBER, GgmlType
from ..support.quoting import one_line

MAGIC = b"GGUF"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32

# Far above any real model's. A file of many gigabytes could otherwise back a count that takes minutes to refute.
_LARGEST_HEADER = 1 << 27
_MOST_KEYS = _MOST_TENSORS = _MOST_INNER_ARRAYS = 1 << 17
_MOST_ITEMS = 1 << 22
_LONGEST_STRING = 1 << 26
_LONGEST_NAME = 1 << 16
_DEEPEST_ARRAY = 4
_FIRST_FETCH, _LARGEST_FETCH = 256 << 10, 4 << 20  # most shards' headers are tiny, and a vocabulary takes about 10 MiB

Fetch = Callable[[int, int], bytes]  # returns a file's bytes from a start up to an end


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: GgmlType
    shape: tuple[int, ...]  # in torch order
    offset: int  # from the start of the file

    @property
    def size(self) -> int:
        return self.kind.size_of(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def parse_header(data: mmap.mmap | bytes, path: Path) -> Header:
    return _parse(_Reader(data, path))


def fetch_header(fetch: Fetch, size: int, path: Path) -> Header:
    """Parse the header of a file that is elsewhere, and fetch little more than that."""
    return _parse(_FetchingReader(fetch, size, path))


def _parse(reader: _Reader) -> Header:
    path = reader.path
    _check_magic(bytes(reader.data[:256]), path)
    version = reader.number("I")
    if version not in (2, 3):
        found = "is big-endian" if version and not version & 0xFFFF else f"has GGUF version {version}"
        raise ModelFileError(f"{path} {found}; use a little-endian file of version 2 or 3")
    tensor_count = reader.count("tensors", _MOST_TENSORS, 24)
    metadata: dict[str, Any] = {}
    for _ in range(reader.count("metadata keys", _MOST_KEYS, 13)):
        key = reader.string(_LONGEST_NAME)
        if key in metadata:
            raise reader.damaged(f"the key {key!r} appears twice")
        metadata[key] = reader.value(reader.number("I"))
    described = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise reader.damaged(f"general.alignment is {reprlib.repr(alignment)}")
    start = reader.position + -reader.position % alignment
    tensors = [TensorInfo(t.name, t.kind, t.shape, start + t.offset) for t in described]
    _check_extent(reader, tensors, alignment)
    return Header(metadata, tensors)


def _check_magic(start: bytes, path: Path) -> None:
    if start.startswith(MAGIC):
        return
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        cause = "is empty; download it again"
    elif text.startswith(b"version https://git-lfs"):
        cause = "is a Git LFS pointer, not the model; run `git lfs pull`, or load it as hf:owner/repo"
    elif text.startswith(b"<"):
        cause = "is a web page (HTML), not a model; download the file itself, or load it as hf:owner/repo"
    elif start[8:10] == b'{"' or path.name == "config.json":
        cause = "is part of a Hugging Face checkpoint, not a GGUF file; run `strata-triton convert` on its folder"
    elif MAGIC.startswith(start):
        cause = "is truncated within its first bytes; download it again"
    else:
        cause = f"is not a GGUF file: it starts with {start[:16]!r}; choose a .gguf model"
    raise ModelFileError(f"{path} {cause}")


def _check_extent(reader: _Reader, tensors: list[TensorInfo], alignment: int) -> None:
    placed = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))
    end, size = max((tensor.offset + tensor.size for tensor in placed), default=reader.position), reader.size
    if end > size:
        first = next(tensor for tensor in placed if tensor.offset + tensor.size > size)
        raise ModelFileError(
            f"{reader.path} is truncated: it has {size} bytes of the {end} that its header describes, "
            f"and tensor {one_line(repr(first.name))} is cut off; download it again"
        )
    for before, after in itertools.pairwise(placed):
        if before.offset + before.size > after.offset:
            raise reader.damaged(f"the tensors {before.name!r} and {after.name!r} overlap")
    if any(reader.data[at : at + 4] == MAGIC for at in (end, end + -end % alignment)):
        raise ModelFileError(
            f"{reader.path} holds several GGUF files in a row, as if shards had been joined with cat; "
            "keep the shards as separate files and name any of them"
        )


class _Reader:
    def __init__(self, data: mmap.mmap | bytes | bytearray, path: Path, size: int | None = None) -> None:
        """Given the file's `size`, the data may be only its start."""
        self.data, self.path, self.position = data, path, len(MAGIC)
        self.size = len(data) if size is None else size
        self._end = min(self.size, _LARGEST_HEADER)
        self._left = {_STRING: _MOST_ITEMS, _ARRAY: _MOST_INNER_ARRAYS}  # for all the lists together

    def damaged(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path} is damaged: {one_line(cause)}; download it again")

    def _overrun(self) -> ModelFileError:
        if self._end < self.size:
            return self.damaged(f"its header claims more than {_LARGEST_HEADER >> 20} MiB")
        return ModelFileError(
            f"{self.path} is truncated or damaged: its header runs past its {self.size} bytes; download it again"
        )

    def _take(self, size: int) -> bytes | bytearray:
        if self.position + size > self._end:
            raise self._overrun()
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, most: int, least_bytes_each: int) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.damaged(f"its header claims an absurd count of {count} {what}")
        if self.position + count * least_bytes_each > self._end:
            raise self._overrun()
        return count

    def string(self, longest: int = _LONGEST_STRING) -> str:
        return self._take(self.count("bytes in a string", longest, 1)).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """Read `count` strings as `string` does, inlined: a vocabulary and its merges are half a million of them."""
        data, at, length_at = self.data, self.position, struct.Struct("<Q").unpack_from
        found, size = [], min(len(data), self._end)
        for _ in range(count):
            if at + 8 > size or (length := length_at(data, at)[0]) > _LONGEST_NAME or at + 8 + length > size:
                self.position = at
                found.append(self.string())  # raises, unless it is merely long or has not been fetched yet
                at, size = self.position, min(len(data), self._end)
            else:
                at += 8 + length
                found.append(data[at - length : at].decode("utf-8", "replace"))
        self.position = at
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.damaged(f"its header has a value of unknown type {kind}")
        if depth > _DEEPEST_ARRAY:
            raise self.damaged("its header nests arrays too deeply")
        item = self.number("I")
        if item in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[item])
            return np.frombuffer(self._take(self.count("array items", _MOST_ITEMS, 1) * dtype.itemsize), dtype)
        costly = _STRING if item == _STRING else _ARRAY
        count = self.count("array items", self._left[costly], 8)
        self._left[costly] -= count
        return self._strings(count) if item == _STRING else [self.value(item, depth + 1) for _ in range(count)]

    def tensor(self) -> TensorInfo:
        name, dimensions = self.string(_LONGEST_NAME), self.number("I")
        if dimensions > 4:
            raise self.damaged(f"tensor {name!r} claims {dimensions} dimensions")
        shape = tuple(self.number("Q") for _ in range(dimensions))[::-1] or (1,)
        number, offset = self.number("I"), self.number("Q")
        if number not in BY_NUMBER:
            cause = f"tensor {name!r} has the unknown ggml type {number}; use another quantization"
            raise ModelFileError(f"{self.path}: {one_line(cause)}")
        kind = BY_NUMBER[number]
        if shape[-1] % kind.block_weights:
            raise self.damaged(f"tensor {name!r} has rows of {shape[-1]}, which are not whole {kind.name} blocks")
        if max(shape) >= 1 << 40 or kind.size_of(shape) >= 1 << 48:
            raise self.damaged(f"tensor {name!r} claims the absurd shape {list(shape)}")
        return TensorInfo(name, kind, shape, offset)


class _FetchingReader(_Reader):
    """Its data grows as the header turns out to be longer."""

    def __init__(self, fetch: Fetch, size: int, path: Path) -> None:
        self._fetch, self._fetched = fetch, bytearray(fetch(0, min(_FIRST_FETCH, size)) if size else b"")
        super().__init__(self._fetched, path, size)

    def _take(self, size: int) -> bytes | bytearray:
        held, needed = len(self._fetched), self.position + size
        if held < needed <= self._end:
            ahead = held + min(3 * held, _LARGEST_FETCH)
            self._fetched += self._fetch(held, min(max(needed, ahead), self._end))
        return super()._take(size)
