"""The folder in which conversations outlive the process.

An *entry* holds a checkpoint: a line of JSON, the token ids, the recurrent state and the last page. Each full page is
a file of its own, named by a digest of all the tokens up to its end, so the turns of a conversation share them. All
bytes after the first line come in pieces, each of which is followed by its CRC-32.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..modelfile import ModelFile
from ..models.layers.base import Ids
from ..options import LoadOptions
from ..support import copying
from ..support.errors import ArgumentError
from ..support.files import replacing, taking_turns, user_path
from ..support.sizes import GIB, MIB
from ..support.threads import ThreadPool
from .checkpoints import Checkpoint, Role, resumable_length, shared_length
from .kv_cache import CacheLayout, Page

_log = logging.getLogger(__name__)

FORMAT, VERSION = "strata_triton conversation", 1
MOST_BYTES = 16 * GIB  # and at most half of what the disk would have free without the folder
_READ_AHEAD_BYTES = 2 * GIB
_PIECE_BYTES, _LONGEST_HEADER = 4 * MIB, 1024
_NAME = re.compile(r"[0-9a-f]{32}\.(entry|page)")  # no other file is ever touched


def identity_of(files: Sequence[ModelFile], options: LoadOptions, layout: CacheLayout) -> str:
    """Digest all that a checkpoint's bytes depend on."""
    digest = hashlib.sha256(repr((options.kv, options.precision, layout)).encode())
    for file in files:
        digest.update(file.fingerprint())
    return digest.hexdigest()


class Entry(NamedTuple):
    """A checkpoint in the folder."""

    path: Path
    ids: Ids
    is_turn: bool  # a later turn replaces it
    offset: int  # of its state in the file
    pages: list[Path]  # the full ones
    position: int = 0  # from which it lets a prompt go on, once `find` has chosen it


def _stored_size(size: int) -> int:
    return size + 4 * -(-size // _PIECE_BYTES)


def _checksum(piece: np.ndarray, path: Path) -> bytes:
    """The name counts too, so that a file in another's place is found out."""
    return zlib.crc32(piece.data, zlib.crc32(path.name.encode())).to_bytes(4, "little")


def _pieces(path: Path, offset: int, target: torch.Tensor) -> Iterator[tuple[Path, int, torch.Tensor]]:
    for first in range(0, len(target), _PIECE_BYTES):
        yield path, offset + _stored_size(first), target[first : first + _PIECE_BYTES]


def _read_piece(path: Path, offset: int, target: torch.Tensor) -> None:
    with devices.using(target.device), path.open("rb") as file:
        staging = devices.host_buffer(target.shape, torch.uint8, target.device)
        file.seek(offset)
        if file.readinto(staging.numpy().data) != len(target) or file.read(4) != _checksum(staging.numpy(), path):
            raise ValueError(f"{path.name} is damaged")
        target.copy_(staging)


def _read_and_discard(paths: Sequence[Path], most: int) -> None:
    buffer = bytearray(_PIECE_BYTES)
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:  # a fault is reported when the file is needed
            while most > 0 and (size := file.readinto(buffer)):
                most -= size


def _write(path: Path, head: bytes, tensors: Sequence[torch.Tensor]) -> None:
    with replacing(path, 0o600) as partial, partial.open("wb") as file:
        file.write(head)
        for piece in (piece.cpu().numpy() for tensor in tensors for _, _, piece in _pieces(path, 0, tensor)):
            file.write(piece.data)
            file.write(_checksum(piece, path))


class PrefixFolder:
    """A thread writes each checkpoint, whose memory must stay as it is while it is `unwritten`."""

    def __init__(self, name: str | os.PathLike[str], identity: str, layout: CacheLayout, device: torch.device) -> None:
        self._folder, self._identity, self._layout = user_path(name).absolute() / "conversations", identity, layout
        self._device, self._entries = device, dict[Path, Entry]()
        self._writes: dict[Checkpoint, Future[None]] = {}
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            self._folder.chmod(0o700)
            with taking_turns(self._folder):
                self._tidy()
        except OSError as error:
            raise ArgumentError(
                f"cannot keep conversations in {self._folder.parent}: {error.strerror}; "
                "give prefix_cache_dir a folder of your own"
            ) from error
        self._writer = ThreadPool(1, "folder")

    def _paths(self, ids: Ids) -> tuple[Path, list[Path]]:
        """Name the entry of these tokens, and their full pages."""
        digest, page, pages = hashlib.sha256(self._identity.encode()), self._layout.page, []
        for first in range(0, len(ids), page):
            digest.update(ids[first : first + page].tobytes())
            pages.append(self._folder / f"{digest.hexdigest()[:32]}.page")
        return pages[-1].with_suffix(".entry"), pages[: len(ids) // page]

    def _open(self, path: Path) -> Entry:
        """Read an entry's tokens. Raises ValueError if it is not one of this model's."""
        with path.open("rb") as file:
            line = file.readline(_LONGEST_HEADER)
        try:
            header = json.loads(line)
            kind, version, tokens = header["format"], header["version"], header["tokens"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError("it is damaged") from None
        if (kind, version) != (FORMAT, VERSION):
            raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
        if header.get("model") != self._identity:
            raise ValueError("it is of another model, kv or precision; give each a folder of its own")
        if not (type(tokens) is int and 0 < 4 * tokens < path.stat().st_size):
            raise ValueError("it is damaged")
        ids = torch.empty(tokens, dtype=torch.int32)
        for piece in _pieces(path, len(line), ids.view(torch.uint8)):
            _read_piece(*piece)
        pages = self._paths(ids.numpy())[1]
        return Entry(path, ids.numpy(), header.get("turn") is True, len(line) + _stored_size(4 * tokens), pages)

    def _drop(self, path: Path, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) else error
        _log.warning("the stored conversation %s is dropped: %s", path, cause)
        self._entries = {other: entry for other, entry in self._entries.items() if other != path}
        with contextlib.suppress(OSError):
            path.unlink()

    def _tidy(self, coming: int = 0, needed: Sequence[Path] = ()) -> bool:
        """Read the new entries, and remove the least recently used until so many more bytes fit, if they can.

        Pages that no entry has go too, unless they are `needed`. The caller must have the folder's lock.
        """
        files = {path: path.stat() for path in self._folder.iterdir() if _NAME.fullmatch(path.name) and path.is_file()}
        sizes = {path: status.st_size for path, status in files.items()}
        room = min(MOST_BYTES, (shutil.disk_usage(self._folder).free + sum(sizes.values())) // 2) - coming
        kept, entries = {path for path in needed if path in files}, {}
        if (room := room - sum(sizes[path] for path in kept)) < 0:
            return False
        for path in sorted(
            (path for path in files if path.suffix == ".entry"), key=lambda path: -files[path].st_mtime_ns
        ):
            try:
                entry = self._entries.get(path) or self._open(path)
                if not all(page in files for page in entry.pages):
                    raise ValueError("some of its pages are missing")
            except (OSError, ValueError) as error:
                self._drop(path, error)
                continue
            more = {path, *entry.pages} - kept
            if (size := sum(sizes[part] for part in more)) <= room:
                entries[path], kept, room = entry, kept | more, room - size
        self._entries = entries
        for path in files.keys() - kept:
            path.unlink(missing_ok=True)
        return True

    def read_ahead(self, most: int) -> None:
        """Start bringing the latest conversations into the system's page cache, up to so many bytes of them."""
        paths = dict.fromkeys(path for entry in self._entries.values() for path in (entry.path, *entry.pages))
        self._writer.submit(_read_and_discard, list(paths), min(most, _READ_AHEAD_BYTES))

    def find(self, ids: Ids) -> Entry | None:
        """Return the entry that saves a prompt the most tokens, with that `position`."""
        is_recurrent, found = self._layout.state_bytes > 0, []
        for entry in self._entries.values():
            position = resumable_length(entry.ids, ids, shared_length(entry.ids, ids), is_recurrent)
            found.append(entry._replace(position=position))
        return max(found, key=lambda entry: entry.position, default=None)

    def read(self, entry: Entry, first: int, pages: Sequence[torch.Tensor], state: torch.Tensor) -> bool:
        """Fill a state, and the pages from number `first` on. If that fails, drop the entry and return False."""
        places = [*((path, 0) for path in entry.pages), (entry.path, entry.offset + _stored_size(len(state)))]
        pieces = list(_pieces(entry.path, entry.offset, state))
        for (path, offset), page in zip(places[first:], pages, strict=False):
            pieces += _pieces(path, offset, page)
        devices.synchronize(self._device)  # the threads' copies must come after the last use of these slots
        reads = {copying.start(_read_piece, *piece): piece[0] for piece in pieces}
        concurrent.futures.wait(reads)
        for read, path in reads.items():
            if isinstance(error := read.exception(), OSError | ValueError):
                self._drop(entry.path, error)
                with contextlib.suppress(OSError):
                    path.unlink()  # or the next write would take it for sound
                return False
            read.result()
        with contextlib.suppress(OSError):
            os.utime(entry.path)
        return True

    def write(self, checkpoint: Checkpoint, bytes_of: Callable[[Page], torch.Tensor]) -> None:
        """Start writing a checkpoint, unless it is too short to be worth a file."""
        if len(checkpoint.ids) >= self._layout.page and checkpoint not in self._writes:
            pages, copied = [bytes_of(page) for page in checkpoint.pages], devices.Fence(self._device)
            self._writes[checkpoint] = self._writer.submit(self._store, checkpoint, checkpoint.role, pages, copied)

    def _store(self, checkpoint: Checkpoint, role: Role, pages: list[torch.Tensor], copied: devices.Fence) -> None:
        ids, (path, page_paths) = checkpoint.ids, self._paths(checkpoint.ids)
        header = {
            "format": FORMAT,
            "version": VERSION,
            "model": self._identity,
            "tokens": len(ids),
            "turn": role is Role.TURN,
        }
        body = [torch.from_numpy(ids).view(torch.uint8), *([checkpoint.state.bytes] if checkpoint.state else [])]
        body += pages[len(page_paths) :]
        copied.synchronize()
        try:
            with taking_turns(self._folder):
                if path.exists():
                    os.utime(path)
                    return
                new = {name: page for name, page in zip(page_paths, pages, strict=False) if not name.exists()}
                size = _LONGEST_HEADER + sum(_stored_size(len(tensor)) for tensor in (*body, *new.values()))
                if not self._tidy(size, page_paths):
                    raise OSError(0, "it is larger than the folder may be")
                for name, page in new.items():
                    _write(name, b"", [page])
                _write(path, json.dumps(header).encode() + b"\n", body)
                for old in self._entries.values() if role is Role.TURN else ():
                    if old.is_turn and shared_length(old.ids, ids) == len(old.ids):
                        old.path.unlink(missing_ok=True)
                self._tidy()
        except OSError as error:
            _log.warning("cannot keep a conversation in %s: %s", self._folder, error.strerror)

    def unwritten(self) -> list[Checkpoint]:
        for checkpoint in [checkpoint for checkpoint, write in self._writes.items() if write.done()]:
            self._writes.pop(checkpoint).result()
        return list(self._writes)

    def wait(self) -> None:
        concurrent.futures.wait(self._writes.values())

    def close(self) -> None:
        self._writer.shutdown()
