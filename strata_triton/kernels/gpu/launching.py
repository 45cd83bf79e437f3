"""Every kernel is launched through here, so that work can be rehearsed and its kernels compiled ahead."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import torch
import triton

from ... import device as devices
from ...errors import DeviceError
from ...progress import Advance, progress
from ..tiles import interpreted

_ALWAYS = {"enable_fp_fusion": True}  # the sums rely on fused multiply-adds, which Triton 3.10 turns off by default
_MOST_THREADS = 16  # Triton's front end holds the GIL, so more only take memory


class _Pointer:
    """All that the compiler asks of a tensor."""

    def __init__(self, dtype: torch.dtype, misalignment: int) -> None:
        self.dtype, self._misalignment = dtype, misalignment

    def data_ptr(self) -> int:
        return self._misalignment


class Variant(NamedTuple):
    """One binary: a kernel, and what it is specialized on."""

    kernel: Any
    arguments: tuple[Any, ...]  # a tensor is a tuple of its dtype and misalignment
    options: tuple[tuple[str, Any], ...]

    def compile(self, device: torch.device) -> None:
        arguments = [_Pointer(*value) if isinstance(value, tuple) else value for value in self.arguments]
        with devices.using(device):
            binary = self.kernel.run(*arguments, grid=(1,), warmup=True, **dict(self.options), **_ALWAYS)
            binary[1, 1, 1]  # builds its launcher and loads it, but runs nothing


_rehearsal: contextvars.ContextVar[dict[Variant, None] | None] = contextvars.ContextVar("rehearsal", default=None)
# By card and variant: the binary, and those of its arguments that came as options.
_loaded: dict[tuple[int, Variant], tuple[Any, tuple[Any, ...]]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """As kernel[grid](...), whose checks and look-ups cost more host time than a short prompt's kernels take."""
    if not isinstance(kernel, triton.JITFunction):  # the interpreter's
        kernel[grid](*arguments, **options)
        return
    described = [
        (value.dtype, value.data_ptr() & 15)
        if isinstance(value, torch.Tensor)
        else (value >> 31 << 31 if slot.do_not_specialize else value)  # it only matters whether a count fits int32
        for value, slot in zip(arguments, kernel.params, strict=False)
    ]
    variant = Variant(kernel, tuple(described), tuple(options.items()))
    if (seen := _rehearsal.get()) is not None:
        seen[variant] = None
    elif loaded := _loaded.get(key := (arguments[0].get_device(), variant)):
        loaded[0][(*grid, 1, 1)[:3]](*arguments, *loaded[1])
    elif (binary := kernel[grid](*arguments, **options, **_ALWAYS)) is not None:  # a hook of Triton's may withhold it
        _loaded[key] = binary, tuple(options[name] for name in kernel.arg_names[len(arguments) :])


def rehearsing() -> bool:
    """If so, no kernel has run, and what they would have written must not be read."""
    return _rehearsal.get() is not None


def rehearse(work: Callable[[], object], device: torch.device) -> list[Variant]:
    """What `work` would have to compile, without running a kernel."""
    if interpreted(device):
        return []
    seen: dict[Variant, None] = {}
    token = _rehearsal.set(seen)
    try:
        work()
    finally:
        _rehearsal.reset(token)
    return list(seen)


def compile_in_parallel(
    variants: Collection[Variant], device: torch.device, advance: Advance, deadline: float = math.inf
) -> dict[Variant, Exception]:
    """Return those that failed. Past the deadline, on the monotonic clock, raise TimeoutError."""
    for variant in variants:  # Triton's source hashes depend on the order in which they are first taken
        _hash_sources((variant.kernel, *variant.arguments))

    def attempt(variant: Variant) -> None:
        with contextlib.suppress(Exception):
            if time.monotonic() < deadline:
                variant.compile(device)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        for _ in as_completed([pool.submit(attempt, variant) for variant in variants]):
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)

    # Triton's in-memory caches are not thread-safe, so this thread has the last word. A hit costs microseconds.
    failures = {}
    for variant in variants:
        if time.monotonic() >= deadline:
            raise TimeoutError
        try:
            variant.compile(device)
        except Exception as error:
            failures[variant] = error
    return failures


def _hash_sources(values: Iterable[Any]) -> None:
    for value in values:
        getattr(value, "cache_key", None)


def reason_for(error: BaseException) -> str:
    """The last line of the first error: Triton wraps it, and puts source code before it."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:200]}" if lines else type(error).__name__


def compile_ahead(work: Callable[[], object], device: torch.device, show_progress: bool) -> None:
    """Compile and load every kernel that `work` launches."""
    variants = rehearse(work, device)
    with progress("Compiling kernels", len(variants), show_progress) as advance:
        failures = compile_in_parallel(variants, device, advance)
    for variant, error in failures.items():
        raise DeviceError(
            f"{variant.kernel.__name__} does not compile for {device} ({reason_for(error)}); "
            "run strata-triton autotune --again on this model to choose kernels that do"
        ) from error
