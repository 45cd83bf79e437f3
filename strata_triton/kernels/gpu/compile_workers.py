"""Compile workers: processes that fill Triton's cache on disk during a first load.

Triton's front end holds the GIL, so threads cannot do it. The workers only save time: whatever they miss, the loading
process compiles by itself.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton

from ...support.errors import reason_for
from ...support.threads import ThreadPool
from .launching import Variant, default_options, hash_sources

_log = logging.getLogger(__name__)

_MOST_WORKERS = 3  # each takes about 400 MiB
_CORES_EACH, _VARIANTS_EACH = 4, 32


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[str, str, str] | None:
        """Pickle a kernel by name and with its hash, which depends on what else a process has hashed before."""
        return (value.fn.__module__, value.__name__, value.cache_key) if isinstance(value, triton.JITFunction) else None


class _Reader(pickle.Unpickler):
    def persistent_load(self, named: tuple[str, str, str]) -> Any:
        function = getattr(importlib.import_module(named[0]), named[1])
        function.hash = named[2]
        return function


@contextlib.contextmanager
def running_workers(variants: Collection[Variant], device: torch.device) -> Iterator[None]:
    """Run compile workers, which start from the last variant and are stopped when the block ends."""
    count = min((os.cpu_count() or 1) // _CORES_EACH - 1, len(variants) // _VARIANTS_EACH, _MOST_WORKERS)
    hash_sources(variants)
    with contextlib.ExitStack() as running:
        try:
            for index in range(0 if getattr(sys, "frozen", False) else count):
                worker = running.enter_context(_start(list(variants)[::-1][index::count], device))
                running.callback(worker.kill)
        except OSError as error:
            _log.warning("no process can help to compile, so the first load takes longer: %s", reason_for(error))
        yield


def _start(variants: list[Variant], device: torch.device) -> subprocess.Popen[bytes]:
    jobs = [(variant, default_options(variant.kernel, device)) for variant in variants]
    with tempfile.TemporaryFile() as job_file:
        _Writer(job_file).dump((triton.runtime.driver.active.get_current_target(), jobs))
        job_file.seek(0)
        return subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=job_file, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"},
        )  # fmt: skip


def _main() -> None:
    """The card is never opened, so a worker takes no VRAM."""
    target, jobs = _Reader(io.BytesIO(sys.stdin.buffer.read())).load()
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    with ThreadPool(_CORES_EACH, "compile") as pool:
        for variant, defaults in jobs:
            pool.submit(variant.binary, defaults)


if __name__ == "__main__":
    _main()
