"""numba set-up, and the scalar helpers that it lacks.

Kernels take plain addresses: turning a tensor into an array costs more than some of them run for.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import caching, ccallback, serialize
from numba.extending import intrinsic

from ...support.files import replacing
from .simd import F32, I32, I64

_log = logging.getLogger(__name__)

# Sums may be reordered, so that they vectorise. NaN and infinity must still propagate.
_FAST_MATH = {"contract", "reassoc"}
_HERE = Path(__file__).parent
_SOURCES = b"".join(path.read_bytes() for path in [*sorted(_HERE.glob("*.py")), _HERE.parent / "formats/codebooks.py"])
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:10]


def renamed(function: Callable[..., Any], variant: str = "") -> Callable[..., Any]:
    """numba's cache notices edits to a kernel's own file only, so each name carries a digest of all the sources."""
    function.__qualname__ = f"{function.__name__}{variant}_{_DIGEST}"
    return function


def kernel(variant: str = "", parallel: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile at first use, and cache the result on disk."""
    compiler = numba.njit(nogil=True, parallel=parallel, fastmath=_FAST_MATH, error_model="numpy")
    return lambda function: _cached(compiler(renamed(function, variant)), function)


def c_function(function: Callable[..., Any], signature: Any, variant: str = "") -> Any:
    """As `numba.cfunc`, with the kernels' cache."""
    compiled = ccallback.CFunc(renamed(function, variant), (signature.args, signature.return_type), {}, {})
    _cached(compiled, function).compile()
    return compiled


def _cached(compiled: Any, function: Callable[..., Any]) -> Any:
    try:
        compiled._cache = _SharedCache(function)
    except RuntimeError:  # numba has tried the package's folder and the user's cache
        _warn_uncached("no folder can be written")
    return compiled


@functools.cache
def _warn_uncached(cause: str | None) -> None:
    _log.warning(
        "cannot cache the CPU kernels (%s), so each run compiles them; set NUMBA_CACHE_DIR to another folder", cause
    )


class _SharedCache(caching.FunctionCache):
    """In numba's folder, but with a file for each entry, named after its key.

    numba's own numbers them in an index, so two processes can each take one number, and leave it with the wrong code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Entries(Path(self.cache_path), function)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_uncached(error.strerror)


class _Entries:
    def __init__(self, folder: Path, function: Callable[..., Any]) -> None:
        self._folder, self._name = folder, function.__qualname__
        self._origin = function.__module__, function.__code__.co_firstlineno, numba.__version__, sys.version

    def _path(self, key: Any) -> Path:
        return self._folder / f"{self._name}-{hashlib.sha256(repr((self._origin, key)).encode()).hexdigest()[:16]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            written_for, code = pickle.loads(self._path(key).read_bytes())
        except Exception:  # a damaged pickle can raise anything, and is compiled again like a missing one
            return None
        return code if written_for == key else None

    def save(self, key: Any, code: Any) -> None:
        with replacing(self._path(key)) as partial:
            partial.write_bytes(serialize.dumps((key, code)))


@intrinsic
def at(typing_context: Any, address: Any, dtype: Any) -> Any:
    """A typed pointer, for `numba.carray` or for indexing."""
    pointer = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.intp, dtype), emit


@intrinsic
def keep_alive(typing_context: Any, array: Any) -> Any:
    """Count as a use: numba frees an array after its last one, whatever still holds its address."""
    return types.void(array), lambda context, builder, signature, arguments: context.get_dummy_value()


@intrinsic
def take_ticket(typing_context: Any, counter: Any) -> Any:
    """Atomically increment the int64 at an address, and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(types.intp), emit


@intrinsic
def multiply_add(typing_context: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return first * second + addend, rounded alike wherever it stands, which a product and a sum need not be."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.call(
            builder.module.declare_intrinsic("llvm.fmuladd", [F32], ir.FunctionType(F32, [F32] * 3)), arguments
        )

    return types.float32(types.float32, types.float32, types.float32), emit


@intrinsic
def float_from_bits(typing_context: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, signature, arguments: builder.bitcast(arguments[0], F32)


@intrinsic
def bits_of_float(typing_context: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, signature, arguments: builder.bitcast(arguments[0], I32)


@numba.njit(fastmath={"contract"})
def exp(x: np.float32) -> np.float32:
    """float32 e**x within 3e-7, in a form that vectorises. It saturates near 1e-38 and 1e38, and keeps NaN."""
    bounded = np.float32(-87) if x < np.float32(-87) else np.float32(88) if x > np.float32(88) else x
    rounder = np.float32(12582912)  # 1.5 * 2**23: adding it leaves a rounded integer in the low bits
    shifted = bounded * np.float32(1.442695041) + rounder
    exponent = shifted - rounder
    rest = bounded - exponent * np.float32(0.693359375) + exponent * np.float32(2.12194440e-4)
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + np.float32(coefficient)
    return np.float32(series * float_from_bits(np.int32((bits_of_float(shifted) + 127) << 23)))
