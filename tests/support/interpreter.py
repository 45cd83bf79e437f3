"""Spare Triton's interpreter the work that it would only repeat or throw away. That was most of the tests' time."""

import operator
from dataclasses import replace

from triton.language import core
from triton.runtime import interpreter

from strata_triton.kernels.gpu import repack
from strata_triton.kernels.gpu.launching import rehearsing


def speed_up():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # outside debug mode, nothing reads the result
    _patch_the_language_once_per_launch()
    _describe_each_type_once()
    _repack_each_tensor_once()


def _patch_the_language_once_per_launch():
    """For each module, and not for each call of a helper."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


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
        elif not rehearsing():
            run(source, target, kind)
            results[key] = target[:size].clone()

    repack.repack = remembering
