"""Run a kernel's SPIR-V on Intel's CPU OpenCL runtime. It shares our memory, so addresses hold as they are."""

import ctypes
import functools
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl

from . import spirv

DPAS_SOURCE = Path(__file__).with_name("dpas.cl").read_text()
_NARROWING_SOURCE = Path(__file__).with_name("narrowing.cl").read_text()
_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}


@functools.cache
def _context():
    warnings.filterwarnings("ignore", "Non-empty compiler output|Pre-build attribute access")
    return cl.Context(dev_type=cl.device_type.CPU)


@functools.cache
def _queue():
    return cl.CommandQueue(_context())


@functools.cache
def _compiled(source):
    return cl.Program(_context(), source).compile(["-cl-std=CL3.0"])


@functools.lru_cache(128)  # enough for a whole model; each takes megabytes, so keeping all would exhaust the RAM
def load(binary, name):
    program = cl.Program(_context(), spirv.for_the_cpu_runtime(binary)).compile()
    sources = [_NARROWING_SOURCE, DPAS_SOURCE] if b"matrix_mad" in binary else [_NARROWING_SOURCE]
    return cl.Kernel(cl.link_program(_context(), [program, *map(_compiled, sources)]), name)


def _pointer(tensor):
    return cl.SVM(np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_uint8)), (1,)))


def run(kernel, grid, threads, shared_bytes, typed_arguments):
    """As Intel's launcher: all arguments but the constants, and then the shared memory."""
    arguments = [
        _pointer(value) if kind.startswith("*") else _SCALARS[kind](value)
        for kind, value in typed_arguments
        if kind != "constexpr"
    ]
    for index, value in enumerate(arguments + [cl.LocalMemory(shared_bytes)] * (shared_bytes > 0)):
        kernel.set_arg(index, value)
    cl.enqueue_nd_range_kernel(_queue(), kernel, (grid[0] * threads, *grid[1:]), (threads, 1, 1)).wait()
