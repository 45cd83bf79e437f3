"""Every kernel is launched through here, so that work can have a dry run, and its kernels compiled ahead."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import as_completed
from typing import Any, NamedTuple

import torch
import triton

from ... import device as devices
from ...support import installation
from ...support.errors import DeviceError, reason_for
from ...support.progress import Advance
from ...support.threads import ThreadPool
from ..tiles import compiler_options

_MOST_THREADS = 16  # Triton's front end holds the GIL, so more only take memory
_compiling = threading.Lock()  # for models that are loaded side by side


class _Pointer:
    """All that the compiler asks of a tensor."""

    def __init__(self, dtype: torch.dtype, misalignment: int) -> None:
        self.dtype, self._misalignment = dtype, misalignment

    def data_ptr(self) -> int:
        return self._misalignment


def default_options(kernel: Any, device: torch.device) -> dict[str, Any]:
    return compiler_options(device, "OVERLAP" in kernel.arg_names)


class Variant(NamedTuple):
    """One binary: a kernel, and what it is specialized on."""

    kernel: Any
    arguments: tuple[Any, ...]  # a tensor is a tuple of its dtype and misalignment
    options: tuple[tuple[str, Any], ...]

    def binary(self, defaults: dict[str, Any]) -> Any:
        arguments = [_Pointer(*value) if isinstance(value, tuple) else value for value in self.arguments]
        options = defaults | dict(self.options)
        return self.kernel.run(*arguments, grid=(1,), warmup=True, **options)

    def build(self, device: torch.device) -> None:
        """Do the slow part of `compile`, which threads may do side by side."""
        with devices.using(device):
            binary = self.binary(default_options(self.kernel, device))
            # Only for the cache on disk. Launchers load into one shared module, so a thread may get another's.
            triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)

    def compile(self, device: torch.device) -> Any:
        with devices.using(device):
            binary = self.binary(default_options(self.kernel, device))
            binary[1, 1, 1]  # loads it and its launcher, but runs nothing
        return binary


class _Binaries:
    """A kernel's loaded binaries. Triton's own look-up costs more host time than a short prompt's kernels take."""

    def __init__(self, kernel: Any) -> None:
        self._counts = [slot.num for slot in kernel.params if slot.do_not_specialize]
        self._others = [slot.num for slot in kernel.params if not (slot.do_not_specialize or slot.is_constexpr)]
        self.loaded: dict[tuple[Any, ...], tuple[Any, Any, tuple[Any, ...], Callable[[int], int]]] = {}

    def describe(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        described = list(arguments)
        for index in self._counts:
            described[index] &= -1 << 31  # it only matters whether a count fits int32
        for index in self._others:
            if isinstance(value := described[index], torch.Tensor):
                described[index] = value.dtype, value.data_ptr() & 15
        return tuple(described)


class _DryRun(NamedTuple):
    variants: dict[Variant, None]
    on_call: Callable[..., None]


_dry_run: contextvars.ContextVar[_DryRun | None] = contextvars.ContextVar("dry_run", default=None)
_binaries: dict[int, _Binaries] = {}  # by the kernel's id, since its hash is slow


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """As kernel[grid](*arguments, **options). The first argument is a tensor, and only constants may be options."""
    if (binaries := _binaries.get(id(kernel))) is None:
        if not isinstance(kernel, triton.JITFunction):  # the interpreter's
            if not in_dry_run():
                kernel[grid](*arguments, **options)
            return
        binaries = _binaries[id(kernel)] = _Binaries(kernel)
    if (dry := _dry_run.get()) is not None:
        dry.variants[Variant(kernel, binaries.describe(arguments), tuple(options.items()))] = None
        return
    index = arguments[0].get_device()
    key = index, binaries.describe(arguments), *options, *options.values()
    if loaded := binaries.loaded.get(key):
        run, handles, rest, stream_of = loaded
        run(*(*grid, 1, 1)[:3], stream_of(index), *handles, *arguments, *rest)
        return
    options = default_options(kernel, arguments[0].device) | options
    try:
        binary = kernel[grid](*arguments, **options)
    except Exception as error:  # Triton, the C++ compiler and the driver each have their own kinds
        raise launch_failure(kernel, arguments[0].device, error) from error
    if binary is not None:  # a hook may withhold it
        rest = tuple(options[name] for name in kernel.arg_names[len(arguments) :])
        # As torch's Inductor does, this calls the launcher itself, with no metadata and no hooks for a profiler.
        handles = binary.function, binary.packed_metadata, None, None, None
        binaries.loaded[key] = binary.run, handles, rest, triton.runtime.driver.active.get_current_stream


def note_call(operation: Callable[..., object], *arguments: Any) -> None:
    """Tell a dry run that an operation is about to launch its kernels, so that `parity` can check the same ones."""
    if (dry := _dry_run.get()) is not None:
        dry.on_call(operation, *arguments)


def in_dry_run() -> bool:
    """In a dry run no kernel runs, so what they would have written must not be read."""
    return _dry_run.get() is not None


def dry_run(work: Callable[[], object], on_call: Callable[..., None] = lambda *_: None) -> list[Variant]:
    """Return what `work` would have to compile, without running a kernel. `on_call` gets what `note_call` does."""
    dry = _DryRun({}, on_call)
    token = _dry_run.set(dry)
    try:
        work()
    finally:
        _dry_run.reset(token)
    return list(dry.variants)


def compile_in_parallel(
    variants: Collection[Variant], device: torch.device, advance: Advance, deadline: float = math.inf
) -> dict[Variant, Exception]:
    """Compile the variants, and return those that failed. Past the monotonic `deadline`, raise TimeoutError."""
    with _compiling:
        _build_all(variants, device, advance, deadline)
        # Triton's in-memory caches are not thread-safe, so this thread has the last word.
        failures = {}
        for variant in variants:
            if time.monotonic() >= deadline:
                raise TimeoutError
            try:
                variant.compile(device)
            except Exception as error:
                failures[variant] = error
        return failures


def _build_all(variants: Collection[Variant], device: torch.device, advance: Advance, deadline: float) -> None:
    hash_sources(variants)

    def attempt(variant: Variant) -> None:
        with contextlib.suppress(Exception):
            if time.monotonic() < deadline:
                variant.build(device)

    pool = ThreadPool(min(os.cpu_count() or 1, _MOST_THREADS), "compile")
    try:
        for _ in as_completed([pool.submit(attempt, variant) for variant in variants]):
            advance(1)
    finally:
        pool.shutdown(cancel_futures=True)


def hash_sources(variants: Iterable[Variant]) -> None:
    """Triton's source hashes depend on the order in which they are first taken."""
    for variant in variants:
        for value in (variant.kernel, *variant.arguments):
            getattr(value, "cache_key", None)


def advice_for(device: torch.device) -> str:
    """Name the installation's faults that would keep any kernel from starting. Empty if none is known."""
    return installation.advice(installation.toolchain_faults()) if device.type == "xpu" else ""


def launch_failure(kernel: Any, device: torch.device, error: Exception) -> DeviceError:
    usual = "run strata-triton doctor, or strata-triton autotune --again on this model to choose other kernels"
    return DeviceError(
        f"{kernel.__name__} does not start on {device} ({reason_for(error)}); {advice_for(device) or usual}"
    )
