"""Time the CPU's expert kernels against ggml's `vec_dot`, on one thread. Prints a Markdown table.

Both sides take turns on a pool of matrices that no cache holds. Rounding the activations is not timed.
"""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from strata_triton.kernels.cpu.rows import PLANES, call_multiplier, multiplier, quantize_row
from strata_triton.kernels.formats.samples import random_weights
from strata_triton.support.ggml_types import BY_NAME

UP, DOWN = (640, 2560), (2560, 640)  # Flash-Next's experts, as rows and columns
UP_TYPES = ["Q2_0", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"]
UP_TYPES += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
CASES = [(name, UP) for name in UP_TYPES] + [(name, DOWN) for name in ("Q2_0", "IQ4_NL", "Q5_1", "Q8_0")]
TURN = 20  # matrices in one timing
GGML_ROWS = 16  # ggml's mul_mat_id takes this many rows through all tokens, so that they stay in the cache
Addresses = NDArray[np.intp]
_WORD = ctypes.c_ssize_t


class Traits(ctypes.Structure):
    _fields_ = (
        ("from_float", ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD)),
        ("vec_dot", ctypes.CFUNCTYPE(None, ctypes.c_int, *[_WORD] * 6, ctypes.c_int)),
        ("vec_dot_type", ctypes.c_int),
    )


def load_ggml(lib: Path) -> Any:
    for name in ("libggml-base.so", "libggml-cpu.so"):  # by path, so that the build's rpath does not matter
        ggml = ctypes.CDLL(str(next(lib.glob(name + "*"), lib / name)), ctypes.RTLD_GLOBAL)
    ggml.ggml_cpu_init()
    ggml.ggml_get_type_traits_cpu.restype = ctypes.POINTER(Traits)
    return ggml


@numba.njit
def run_ours(function: int, matrices: Addresses, shape: tuple[int, int, int], x: Addresses, out: Addresses) -> None:
    rows, row_bytes, columns = shape
    inputs, outputs = np.intp(x.ctypes.data), np.intp(out.ctypes.data)
    for matrix in matrices:
        call_multiplier(function, (matrix, rows, row_bytes, columns, inputs, outputs, len(x)))


@numba.njit
def run_ggml(vec_dot: Any, matrices: Addresses, shape: tuple[int, int, int], x: Addresses, out: Addresses) -> None:
    rows, row_bytes, columns = shape
    for matrix in matrices:
        for first in range(0, rows, GGML_ROWS):
            for token in range(len(x)):
                for row in range(first, first + GGML_ROWS):
                    vec_dot(columns, out[token] + 4 * row, 0, matrix + row * row_bytes, 0, x[token], 0, 1)


def aligned(*shape: int) -> NDArray[np.uint8]:
    spare = np.zeros(np.prod(shape) + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][: np.prod(shape)].reshape(shape)


def addresses(array: NDArray[Any]) -> Addresses:
    return array.ctypes.data + np.arange(len(array)) * array.strides[0]


def measure(ggml: Any, args: argparse.Namespace, name: str, rows: int, columns: int) -> list[str]:
    """For each count of tokens: both sides' median microseconds per matrix, and the median ratio of the pairs."""
    rng, kind = np.random.default_rng(0), BY_NAME[name]
    clock: Callable[[], float] = time.perf_counter if args.wall else time.thread_time
    shape = rows, kind.size_of([columns]), columns
    pool = aligned(args.turns, TURN, *shape[:2])
    pool[:] = random_weights(name, (TURN, rows, columns), rng)
    turns = itertools.cycle(rng.permutation(addresses(pool.reshape(-1, *shape[:2]))).reshape(-1, TURN))

    x = rng.standard_normal((max(args.tokens), columns), np.float32)
    rounded, out = aligned(2, len(x), PLANES * columns), np.zeros((2, len(x), rows), np.float32)
    traits = ggml.ggml_get_type_traits_cpu(kind.number).contents
    for row, ours, theirs in zip(addresses(x), *map(addresses, rounded), strict=True):
        quantize_row(row, columns, ours)
        ggml.ggml_get_type_traits_cpu(traits.vec_dot_type).contents.from_float(row, theirs, columns)
    sides = [(run_ours, multiplier(kind.number, True).address), (run_ggml, traits.vec_dot)]

    def microseconds(side: int, tokens: int, matrices: Addresses) -> float:
        run, function = sides[side]
        inputs, outputs = addresses(rounded[side, :tokens]), addresses(out[side, :tokens])
        began = clock()
        run(function, matrices, shape, inputs, outputs)
        return (clock() - began) * 1e6 / TURN

    cells = []
    for tokens in args.tokens:
        same = next(turns)
        microseconds(0, tokens, same), microseconds(1, tokens, same)
        found, expected = out[:, :tokens]
        if not np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected):
            raise SystemExit(f"{name}: the two sides disagree at {tokens} tokens")
        pairs = [[microseconds(side, tokens, next(turns)) for side in (0, 1)] for _ in range(args.pairs)]
        cells.append(" / ".join(f"{statistics.median(times):.0f}" for times in zip(*pairs, strict=True)))
        cells.append(f"{statistics.median(theirs / ours for ours, theirs in pairs):.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lib", type=Path, required=True, help="folder of libggml-base.so and libggml-cpu.so")
    parser.add_argument("--types", type=lambda text: text.split(","), help="list: only these types")
    parser.add_argument("--tokens", type=lambda text: [int(n) for n in text.split(",")], default=[1, 4], help="list")
    parser.add_argument("--pairs", type=int, default=30, help="timings of each side")
    parser.add_argument("--turns", type=int, default=15, help=f"the pool's size, in turns of {TURN} matrices")
    parser.add_argument("--wall", action="store_true", help="wall time, where the thread's CPU clock is coarse")
    args = parser.parse_args()
    ggml = load_ggml(args.lib.resolve())
    print("| Type | Shape |", *(f"{tokens}-token µs, ours / ggml | Ratio |" for tokens in args.tokens))
    print("|---" * (2 + 2 * len(args.tokens)) + "|")
    for name, (rows, columns) in CASES:
        if not args.types or name in args.types:
            cells = measure(ggml, args, name, rows, columns)
            print("|", " | ".join([name, f"{rows} x {columns}", *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
