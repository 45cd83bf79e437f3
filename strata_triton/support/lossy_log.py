"""A standard error that drops what it cannot take, so that a full disk or a stalled reader holds up no request."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import select
import sys
from collections.abc import Iterator
from typing import Any

_ATOMIC_BYTES = 512  # a pipe that has any room takes so many without blocking


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            for start in range(0, len(data), _ATOMIC_BYTES):
                if os.name == "posix" and not select.select([], [self], [], 0)[1]:
                    break
                super().write(data[start : start + _ATOMIC_BYTES])
        return len(data)


@contextlib.contextmanager
def lossy_stderr(log: logging.Logger) -> Iterator[None]:
    """Replace the process's own standard error for a block, also in a logger's handlers."""
    stream = sys.__stderr__
    if sys.stderr is not stream or stream is None:
        yield
        return
    file = _LossyFile(stream.fileno(), "w", closefd=False)
    lossy = io.TextIOWrapper(file, stream.encoding, "backslashreplace", write_through=True)
    handlers = [one for one in log.handlers if isinstance(one, logging.StreamHandler) and one.stream is stream]
    with contextlib.redirect_stderr(lossy):
        for handler in handlers:
            handler.stream = lossy  # for good, since closing the model logs too
        yield
