"""Spare Triton's interpreter the work that it would only repeat or throw away. That was most of the tests' time."""

from dataclasses import replace

from triton.runtime import interpreter

from strata_triton.kernels.gpu import repack
from strata_triton.kernels.gpu.launching import rehearsing


def speed_up():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # outside debug mode, nothing reads the result
    _patch_the_language_once_per_launch()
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
