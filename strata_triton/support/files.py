"""Paths that users name, and files that processes share: they appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".strata_triton-{}.part"
_LOCK_SECONDS = 30


def is_path(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(os.fspath(name)) and "\0" not in str(name)


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own raises for a name such as ~draft.gguf


def read_small(path: Path, largest: int) -> bytes:
    """Raises ValueError for a file of more bytes, and for a pipe or a device, which may never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file")
    if status.st_size <= largest:
        with path.open("rb") as file:  # which may be a newer one by now
            if (size := os.fstat(file.fileno()).st_size) <= largest:
                return file.read(size)
    raise ValueError("it is far too large")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a name to write to. It takes the place of `path` if the block succeeds, and is removed if not.

    On Linux it is in no folder until then, so a killed process leaves nothing. Elsewhere the next writer removes it.
    """
    remove_partial_files(path.parent)
    with _nameless(path.parent, mode) as nameless:
        if nameless is None:
            with _named(path, mode) as partial:
                yield partial
            return
        yield (alias := _alias(nameless))
        _sync(nameless)
        _hold(nameless)
        partial = _partial_beside(path)
        try:
            # Given a descriptor, which an absolute name leaves unused, every Python follows the alias.
            os.link(alias, partial, src_dir_fd=nameless)
        except OSError:  # the file system has no hard links
            with _named(path, mode) as copy:
                shutil.copyfile(alias, copy)
            return
        try:
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _alias(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _partial_beside(path: Path) -> Path:
    return path.with_name(_PARTIAL.format(os.urandom(8).hex()))


@contextlib.contextmanager
def _nameless(folder: Path, mode: int) -> Iterator[int | None]:
    """A new file on the folder's disk that can be opened by its alias, or None where there is no such thing."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor: int | None = (opened := os.open(folder, os.O_TMPFILE | os.O_RDWR, mode))
            stack.callback(os.close, opened)
            _alias(opened).open("wb").close()
        except (AttributeError, OSError):
            descriptor = None
        yield descriptor


@contextlib.contextmanager
def _named(path: Path, mode: int) -> Iterator[Path]:
    while True:
        partial = _partial_beside(path)
        try:
            with open(partial, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                _hold(file.fileno())
                if not partial.exists():  # another writer cleared up before it was held
                    continue
                yield partial
                _sync(file.fileno())
                if sys.platform == "win32":  # which renames no open file
                    file.close()
                partial.replace(path)
                return
        finally:
            partial.unlink(missing_ok=True)


def _sync(descriptor: int) -> None:
    """Flush a file to disk, or a power cut could keep the new name and lose the bytes."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _hold(descriptor: int) -> None:
    """Mark a file as in use, until it is closed or its process dies."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # without locks, nothing counts as abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def remove_if_abandoned(partial: Path, lock: Path) -> None:
    """Remove a file unless its writer lives, and so holds `lock`. Windows needs no lock: it removes no open file."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform != "win32" and lock.is_file():
            fcntl.flock(stack.enter_context(lock.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Remove the files that killed processes left in `replacing`."""
    with contextlib.suppress(OSError):
        for partial in folder.glob(_PARTIAL.format("*")):
            remove_if_abandoned(partial, partial)


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Lock a folder, which is made if need be, to read, change and replace a file in it. Readers need no lock."""
    import filelock  # slow to import, and most commands write nothing

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        turn = lock.acquire(_LOCK_SECONDS, poll_interval=0.01)
    except filelock.Timeout as error:
        raise OSError(errno.EBUSY, f"another process keeps {lock.lock_file} locked") from error
    except NotImplementedError:  # the file system has no locks; a lost entry is better than none
        yield
        return
    with turn:
        yield
