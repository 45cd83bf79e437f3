"""Counters that threads hand work over by, outside the GIL. Waking a sleeping thread takes as long as an expert."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import kernel
from .simd import I32, I64

FOR_EVER = 1 << 62
PATIENCE = 100_000  # spins while waiting for more work, a few milliseconds, before a thread sleeps
_SPINS_PER_YIELD = 256
_FIRST_YIELD = 4096  # about a layer's time; yielding sooner cost a decode step up to a tenth


@intrinsic
def read(typing_context: Any, counter: Any) -> Any:
    """The int64 at an address, and with it all that was written before `add` raised it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.intp), emit


@intrinsic
def add(typing_context: Any, counter: Any, amount: Any) -> Any:
    """Add to a counter atomically, and return the new count."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = builder.inttoptr(arguments[0], I64.as_pointer())
        return builder.add(builder.atomic_rmw("add", pointer, arguments[1], "acq_rel"), arguments[1])

    return types.int64(types.intp, types.int64), emit


@intrinsic
def claim(typing_context: Any, counter: Any, count: Any) -> Any:
    """Add 1 to a counter if it still holds `count`, and return whether it did."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer, raised = builder.inttoptr(arguments[0], I64.as_pointer()), builder.add(arguments[1], I64(1))
        return builder.extract_value(builder.cmpxchg(pointer, arguments[1], raised, "acq_rel", "acquire"), 1)

    return types.boolean(types.intp, types.int64), emit


@intrinsic
def _pause(typing_context: Any) -> Any:
    """Leave the core to its other thread."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            plain = ir.FunctionType(ir.VoidType(), [])
            builder.call(cgutils.get_or_insert_function(builder.module, plain, "llvm.x86.sse2.pause"), [])

    return types.void(), emit


@intrinsic
def call(typing_context: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a C function of up to three integers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.call(builder.inttoptr(arguments[0], ir.FunctionType(I32, [I64] * 3).as_pointer()), arguments[1:])

    return types.int32(types.intp, types.intp, types.intp, types.intp), emit


@functools.cache
def yielder() -> int:
    """The address of the system's function that lets another thread run."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


@kernel()
def idle(spin: int, give_way: int) -> None:
    """Spin once. `give_way` is `yielder()`: the thread that is waited for may need this very core."""
    _pause()
    if spin >= _FIRST_YIELD and spin % _SPINS_PER_YIELD == 0:
        call(give_way, 0, 0, 0)


@kernel()
def wait_for(counter: int, least: int, spins: int, give_way: int) -> None:
    for spin in range(1, spins):
        if read(counter) >= least:
            return
        idle(spin, give_way)


@kernel()
def raise_to(counter: int, count: int) -> None:
    """Set a counter that only one thread writes."""
    add(counter, count - read(counter))


@kernel()
def raise_and_wait(counter: int, count: int, awaited: int, least: int, spins: int, give_way: int) -> None:
    """Raise one counter and wait for another in one call, so that the thread which answers finds the GIL free."""
    raise_to(counter, count)
    wait_for(awaited, least, spins, give_way)
