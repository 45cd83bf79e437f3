"""The CPU's row loop, called as the threads call it."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from strata_triton.kernels.cpu.rows import PLANES, multiplier, quantize_row
from strata_triton.kernels.formats.samples import random_blocks, random_weights, values_of
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES

QUANTIZED = [name for name in TYPES if not BY_NAME[name].is_float]


def columns_for(name):
    """Two stripes, then a whole vector and an odd group, as far as the type's blocks allow."""
    return 608 - 608 % BY_NAME[name].block_weights


def multiply(name, raw, x, quantized=True):
    tokens, columns = x.shape
    if quantized:
        rounded = np.full((tokens, PLANES * columns + 64), 0xFF, np.uint8)
        for source, target in zip(x, rounded, strict=True):
            quantize_row(source.ctypes.data, columns, target.ctypes.data)
        assert (rounded[:, PLANES * columns :] == 0xFF).all()
        x = rounded
    out = np.zeros((tokens, len(raw)), np.float32)
    inputs, outputs = (np.array([row.ctypes.data for row in rows], np.intp) for rows in (x, out))
    function = multiplier(BY_NAME[name].number, quantized).ctypes
    function(raw.ctypes.data, *raw.shape, columns, inputs.ctypes.data, outputs.ctypes.data, tokens)
    return out


@pytest.mark.parametrize(("name", "quantized"), [(name, name in QUANTIZED) for name in TYPES] + [("Q5_1", False)])
def test_numba_gives_a_token_the_same_bits_in_any_tile_of_every_type(name, quantized):
    rng, columns = np.random.default_rng(0), columns_for(name)
    raw, x = random_weights(name, (9, columns), rng), rng.standard_normal((8, columns), np.float32)
    alone = np.concatenate([multiply(name, raw, token[None], quantized) for token in x])
    for tokens in range(2, 9):
        chosen = rng.permutation(8)[:tokens]
        assert multiply(name, raw, x[chosen], quantized).tobytes() == alone[chosen].tobytes()


@pytest.mark.parametrize("name", QUANTIZED)
def test_numba_is_exact_on_activations_that_need_no_rounding(name):
    """One wrong grid entry would hide in the error of rounding. These rows hold each of IQ1's 16 times on average."""
    rng, columns = np.random.default_rng(0), columns_for(name)
    raw, groups = random_weights(name, (512, columns), rng), rng.integers(-127, 128, (2, columns // 32, 32))
    groups[..., 5] = 127
    x = (groups * rng.uniform(0.5, 2, (2, columns // 32, 1))).reshape(2, columns).astype(np.float32)
    expected = x.astype(np.float64) @ values_of(name, raw).double().numpy().T
    assert np.abs(multiply(name, raw, x) - expected).max() < 5e-6 * expected.std()


@pytest.mark.parametrize("name", QUANTIZED)
def test_numba_sums_the_largest_codes_without_overflow(name):
    """A row repeats one byte, and a token has the signs of its row."""
    repeated = SimpleNamespace(
        integers=lambda low, high, shape, dtype: (
            np.arange(256, dtype=dtype).repeat(np.prod(shape) // 256).reshape(shape)
        )
    )
    raw = random_blocks(name, (256, 256), np.ones, repeated)
    weights = values_of(name, raw).double().numpy()
    x = np.where(weights < 0, -127, 127).astype(np.float32)
    assert np.allclose(multiply(name, raw, x).diagonal(), 127 * np.abs(weights).sum(1), rtol=1e-6, atol=0)


@pytest.mark.skipif(not psutil.POSIX, reason="needs mprotect")
@pytest.mark.parametrize("name", QUANTIZED)
def test_numba_reads_nothing_around_the_weights(name):
    """A mapped file can end with a tensor's last byte."""
    rng, page = np.random.default_rng(0), mmap.PAGESIZE
    raw, x = random_weights(name, (1, 256), rng), rng.standard_normal((1, 256), np.float32)
    pages = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for guard in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + guard), ctypes.c_size_t(page), 0) == 0
    for start in (page, 2 * page - raw.size):
        placed = pages[None, start : start + raw.size]
        placed[:] = raw
        assert np.array_equal(multiply(name, placed, x), multiply(name, raw, x))
