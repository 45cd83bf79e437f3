"""Tell a watcher of each operation that launches kernels, so that `parity` can check the same ones."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

Watcher = Callable[..., None]  # gets the operation, and then its arguments
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_watcher: contextvars.ContextVar[Watcher | None] = contextvars.ContextVar("watcher", default=None)


def watched(operation: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(operation)
    def call(*arguments: Any, **keywords: Any) -> _Result:
        if (watcher := _watcher.get()) is not None:
            watcher(call, *arguments, **keywords)
        return operation(*arguments, **keywords)

    return call


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
