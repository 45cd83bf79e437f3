"""Spare Triton's interpreter the work that it would only repeat or throw away. That was most of the tests' time."""

import functools
import operator
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter

from strata_triton.kernels.gpu import dequantize, repack
from strata_triton.kernels.gpu.launching import in_dry_run

from . import replaying


def speed_up():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # outside debug mode, nothing reads the result
    interpreter.TensorHandle.__post_init__ = lambda handle: None  # it checks the interpreter, and no kernel
    _patch_the_language_for_good()
    _load_through_numpy()
    _multiply_all_rows_alike()
    replaying.install()
    _describe_each_type_once()
    _repack_each_tensor_once()
    _run_one_kernel_at_a_time()


def _run_one_kernel_at_a_time():
    """The interpreter's state is global, and the tests' workers are threads."""
    run, turn = interpreter.GridExecutor.__call__, threading.RLock()

    def in_turn(*arguments, **options):
        with turn:
            return run(*arguments, **options)

    interpreter.GridExecutor.__call__ = in_turn


def _patch_the_language_for_good():
    """And not for each launch and each call of a helper. Nothing is compiled in this process."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": core}))
    nothing_to_undo = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: nothing_to_undo


def _load_through_numpy():
    """It gathers several times faster than Triton's own loop."""

    @functools.cache
    def memory(dtype):
        """Element n starts at address n + 1, since NumPy takes no null pointer."""
        layout = {"version": 3, "data": (1, True), "shape": (1 << 57,), "strides": (1,), "typestr": dtype.str}
        return np.asarray(SimpleNamespace(__array_interface__=layout))

    def load(addresses, mask, other, dtype):
        places = np.subtract(addresses.view(np.int64), 1, order="C")
        if mask.all():
            return memory(dtype)[places]
        values = np.array(other, dtype, order="C")
        values[mask] = memory(dtype)[places[mask]]
        return values

    interpreter._interpreter.load = load


def _multiply_all_rows_alike():
    """As a GPU does. On some processors NumPy's float32 product rounds a row by its place in the tile."""
    original = interpreter.InterpreterBuilder.create_dot

    def dot(builder, a, b, total, *options):
        if total.data.dtype != np.float32 or a.data.dtype.kind != "f":
            return original(builder, a, b, total, *options)
        product = np.matmul(a.data, b.data, dtype=np.float64).astype(np.float32)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _describe_each_type_once():
    """Every operation builds its result's shape and type anew, from the same few."""
    new_block, new_tensor, numpy_type = core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *map(operator.index, shape))) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def known_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    core.block_type.__init__, core.tensor.__init__, interpreter._get_np_dtype = block, tensor, known_numpy_type


def _repack_each_tensor_once():
    """Many tests load the same tiny models."""
    run, results = repack.repack, {}

    def remembering(source, target, kind):
        count, rows, row_bytes = source.shape
        size = count * repack.stored_bytes(kind, rows, row_bytes // kind.block_bytes * kind.block_weights)
        key = kind, source.shape, source.numpy().tobytes()
        if key in results:
            target[:size] = results[key]
        elif not in_dry_run():
            run(source, target, kind)
            results[key] = target[:size].clone()

    repack.repack = dequantize.repack = remembering
