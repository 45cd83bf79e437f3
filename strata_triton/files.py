"""Paths that users name, and files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def is_path(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and bool(os.fspath(name)) and "\0" not in str(name)


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own raises for a name such as ~draft.gguf


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It takes the place of `path` if the block succeeds, and is removed if not."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
