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


class _Binaries:
    """A kernel's loaded binaries. Triton's own look-up costs more host time than a short prompt's kernels take."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._counts = [slot.num for slot in kernel.params if slot.do_not_specialize]
        self._others = [slot.num for slot in kernel.params if not (slot.do_not_specialize or slot.is_constexpr)]
        self._loaded: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}

    def describe(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        described = list(arguments)
        for index in self._counts:
            described[index] &= -1 << 31  # it only matters whether a count fits int32
        for index in self._others:
            if isinstance(value := described[index], torch.Tensor):
                described[index] = value.dtype, value.data_ptr() & 15
        return tuple(described)

    def launch(self, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        key = arguments[0].get_device(), self.describe(arguments), *options, *options.values()
        if loaded := self._loaded.get(key):
            binary, rest = loaded
            binary[(*grid, 1, 1)[:3]](*arguments, *rest)
        elif (binary := self._kernel[grid](*arguments, **options, **_ALWAYS)) is not None:  # a hook may withhold it
            self._loaded[key] = binary, tuple(options[name] for name in self._kernel.arg_names[len(arguments) :])


_rehearsal: contextvars.ContextVar[dict[Variant, None] | None] = contextvars.ContextVar("rehearsal", default=None)
_binaries: dict[int, _Binaries] = {}  # by the kernel's id, since its hash is slow


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """As kernel[grid](*arguments, **options). The first argument is a tensor, and only constants may be options."""
    if (binaries := _binaries.get(id(kernel))) is None:
        if not isinstance(kernel, triton.JITFunction):  # the interpreter's
            kernel[grid](*arguments, **options)
            return
        binaries = _binaries[id(kernel)] = _Binaries(kernel)
    if (seen := _rehearsal.get()) is None:
        binaries.launch(grid, arguments, options)
    else:
        seen[Variant(kernel, binaries.describe(arguments), tuple(options.items()))] = None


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
