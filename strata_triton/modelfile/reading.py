"""Reads that fail with an error, where a mapped page of a shrunken file would kill the process."""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import queue
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..support.errors import ModelFileError

_SAMPLES, _SAMPLE_BYTES = 32, 256
_MOST_BUFFERS = 1024  # in one call of the system
_SECTOR = 4096  # a direct read's offset, length and address are multiples of this
_HUGE_PAGE = 2 << 20
DIRECT_BYTES = 2 * _HUGE_PAGE  # of the aligned buffer that each direct read goes through
LONGEST_READ = DIRECT_BYTES - _SECTOR  # that fits there, wherever it starts


class OpenFile:
    """An open file, which stays the same if its name is removed or given to another. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path, self._real_path = path, path.resolve()
        self._idle: queue.SimpleQueue[io.FileIO] = queue.SimpleQueue()  # handles for `_read_by_seeking`
        weakref.finalize(self, _close_all, self._idle)
        self._aligned: list[memoryview] = []  # idle buffers for `_read_directly`; the last is likely in a CPU's cache
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        self.size, self._written = status.st_size, status.st_mtime_ns
        self._sample = self._take_sample()

    def _take_sample(self) -> bytearray:
        size = min(self.size, _SAMPLE_BYTES)
        sample = bytearray(_SAMPLES * size)
        for index in range(_SAMPLES if size else 0):
            self.read_into((self.size - size) * index // (_SAMPLES - 1), [memoryview(sample)[index * size :][:size]])
        return sample

    def _error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path} {cause}; check the file and its disk, and load the model again")

    def check(self) -> None:
        """Raise if the file has shrunk, or has been written and no longer matches a sample of its bytes."""
        try:
            status = os.fstat(self.descriptor)
        except OSError as error:
            raise self._error(f"cannot be read ({error.strerror})") from error
        if status.st_size < self.size:
            raise self._error(f"has shrunk from {self.size} to {status.st_size} bytes while in use")
        if status.st_mtime_ns != self._written and self._take_sample() != self._sample:
            raise self._error("has been overwritten while in use")
        self._written = status.st_mtime_ns

    @functools.cached_property
    def _direct_descriptor(self) -> int | None:
        try:
            descriptor = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, descriptor)
            os.preadv(descriptor, [mmap.mmap(-1, _SECTOR)], 0)
        except (AttributeError, OSError):  # it is not Linux, or the file system has no direct reads
            return None
        return descriptor

    @property
    def has_direct_reads(self) -> bool:
        return self._direct_descriptor is not None

    def expect_scattered_reads(self) -> None:
        """Have `read_into` read no more from the disk than it is asked for."""
        self._advise("POSIX_FADV_RANDOM", 0, 0)

    def drop_cached(self, offset: int, size: int) -> None:
        """Take some bytes out of the page cache, with the rest of their pages."""
        lead = offset % mmap.PAGESIZE
        self._advise("POSIX_FADV_DONTNEED", offset - lead, lead + size + -(offset + size) % mmap.PAGESIZE)

    def _advise(self, advice: str, offset: int, size: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Windows takes none
            os.posix_fadvise(self.descriptor, offset, size, getattr(os, advice))

    def read_into(self, offset: int, buffers: Sequence[memoryview], direct: bool = False) -> None:
        """Fill all the buffers from consecutive bytes of the file. A `direct` read goes past the page cache."""
        waiting, read_some = list(buffers), self._read_directly if direct else self._read_some
        while waiting:
            try:
                count = read_some(offset, waiting)
            except OSError as error:
                raise self._error(f"cannot be read at byte {offset} ({error.strerror})") from error
            if not count:
                raise self._error(f"has shrunk while in use, and has no byte {offset}")
            offset += count
            while waiting and count >= len(waiting[0]):
                count -= len(waiting.pop(0))
            if count:
                waiting[0] = waiting[0][count:]

    def _read_some(self, offset: int, buffers: list[memoryview]) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, buffers[:_MOST_BUFFERS], offset)
        return self._read_by_seeking(offset, buffers[0])

    def _read_directly(self, offset: int, buffers: list[memoryview]) -> int:
        """Read whole sectors into an aligned buffer, since a tensor's bytes start anywhere in one."""
        assert self._direct_descriptor is not None
        try:
            room = self._aligned.pop()
        except IndexError:
            room = _huge_pages(DIRECT_BYTES)
        lead, done = offset % _SECTOR, 0
        size = min(lead + sum(map(len, buffers)), DIRECT_BYTES)
        count = os.preadv(self._direct_descriptor, [room[: size + -size % _SECTOR]], offset - lead)
        read = np.frombuffer(room, np.uint8)[lead:count]
        for buffer in buffers:
            part = read[done : done + len(buffer)]
            np.copyto(np.asarray(buffer)[: len(part)], part)  # numpy releases the GIL
            done += len(part)
        self._aligned.append(room)
        return done

    def _read_by_seeking(self, offset: int, buffer: memoryview) -> int:
        """Read on Windows, where reads through one handle take turns. Each read that is under way has its own."""
        try:
            handle = self._idle.get_nowait()
        except queue.Empty:
            handle = self._open_again()
        try:
            handle.seek(offset)
            return handle.readinto(buffer)
        finally:
            self._idle.put(handle)

    def _open_again(self) -> io.FileIO:
        """Open the file again by its name, which Windows does not let an open file lose."""
        handle = io.FileIO(self._real_path)
        if not os.path.sameopenfile(handle.fileno(), self.descriptor):
            handle.close()
            raise self._error("has been replaced while in use")
        return handle


class AbsentFile(OpenFile):
    """Stands for a file that has not been downloaded, and of which only the name and the size are known."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size

    def check(self) -> None:
        raise ModelFileError(f"only the header of {self.path} has been read; load the model to download it")


def _huge_pages(size: int) -> memoryview:
    """Return memory that starts on a huge page, since a disk is slower to fill many small ones."""
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[-np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE :][:size]


def _close_all(handles: queue.SimpleQueue[io.FileIO]) -> None:
    while not handles.empty():
        handles.get().close()
