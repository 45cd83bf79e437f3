"""Runs a chat template in a process of its own: Jinja's sandbox limits neither time nor memory."""

from __future__ import annotations

import contextlib
import io
import pickle
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from ..support.errors import ArgumentError, ModelFileError

_SECONDS = 5.0  # real templates take milliseconds
_START = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError(f"{type(value)} is not one of Python's plain types")


class Renderer:
    """Renders one template. Its process starts with the first text, and again after a failure."""

    def __init__(self, source: str) -> None:
        self._source, self._lock = source, threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None

    def __call__(self, variables: dict[str, Any]) -> str:
        try:
            _PlainPickler(request := io.BytesIO()).dump((_SECONDS, self._source, variables))
        except pickle.PicklingError:  # the caller's own objects cannot travel
            outcome, text = _render_here(self._source, variables)
        else:
            outcome, text = self._ask(request.getvalue())
        if outcome == "refused":
            raise ArgumentError(f"the model's chat template refuses these messages: {text}")
        if outcome != "done":
            raise ModelFileError(
                f"the model's chat template failed ({text}); check the messages, or replace it with chat_template"
            )
        return text

    def _ask(self, request: bytes) -> tuple[str, str]:
        with self._lock, contextlib.ExitStack() as failure:
            failure.callback(self.close)  # also after an interrupt, which would leave an answer in the pipe
            child, began = self._running(), time.monotonic()
            assert child.stdin and child.stdout
            with contextlib.suppress(OSError):
                child.stdin.write(len(request).to_bytes(8, "little") + request)
                child.stdin.flush()
            outcome, _, size = child.stdout.readline().decode().partition(" ")
            if not size or len(data := child.stdout.read(int(size))) < int(size):
                return "failed", _too_slow() if time.monotonic() - began >= _SECONDS else "its process died"
            failure.pop_all()
            return outcome, data.decode(errors="surrogatepass")

    def _running(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                [sys.executable, "-S", "-c", _START, Path(__file__).with_name("sandbox.py"), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C
            )
            self._end = weakref.finalize(self, _end, self._child)
        return self._child

    def close(self) -> None:
        with self._lock:
            if self._child:
                self._end()
                self._child = None


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), child:
        child.kill()


def _too_slow() -> str:
    return f"it runs for more than {_SECONDS:g} seconds"


def _render_here(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """Render in this process. The watchdog stops endless loops, but not a single huge operation."""
    from .sandbox import render

    deadline, previous = time.monotonic() + _SECONDS, sys.gettrace()

    def watch(frame: Any, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != "<template>":  # elsewhere, Jinja might swallow the error
            return None
        if time.monotonic() > deadline:
            raise TimeoutError(_too_slow())
        return watch

    sys.settrace(watch)
    try:
        return render(source, variables)
    finally:
        sys.settrace(previous)
