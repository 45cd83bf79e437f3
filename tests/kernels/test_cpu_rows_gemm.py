"""The CPU's GEMM for prompts, and how its work is divided. `test_portability.py` runs it on other CPUs' forms."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from strata_triton.kernels import cpu
from strata_triton.kernels.cpu import prefill, workers
from strata_triton.kernels.cpu.gemm import rounded_reference
from strata_triton.kernels.formats.samples import random_weights, values_of
from strata_triton.kernels.gpu.matmul import expert_ffn_reference
from strata_triton.kernels.matrices import DECODE_ROWS, LONGEST_GRAPH
from strata_triton.kernels.paths import PathRules
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES, relative_error
from tests.support.layer import Layer

CPU = torch.device("cpu")
MANY = 83  # tokens: every type takes the GEMM, and a last tile is partly filled
GEMM_TOKENS = 24  # from which Q8_0 does
LOADS = [1, GEMM_TOKENS - 1, GEMM_TOKENS, 0, 131, DECODE_ROWS]  # both kernels, an idle expert, and one that is split


def linear(name, raw, x, exact=False):
    return cpu.linear(x, cpu.store([raw[None]], BY_NAME[name], x.shape[1], CPU), exact)


def normal(rng, *shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def q8_0(codes):
    """Blocks with a scale of 1, for codes [rows, columns]."""
    groups = codes.astype(np.int8).reshape(-1, 32).view(np.uint8)
    return np.hstack([np.ones((len(groups), 1), np.float16).view(np.uint8), groups]).reshape(len(codes), -1)


def expert_rows(layer, x, ids, groups=(slice(None),), chunk=LONGEST_GRAPH + 1):
    """Each group of experts is a pass. By default the tokens are part of a chunk that is too long to be padded."""
    passes = []
    for group in groups:
        absent = torch.ones(len(layer.values[0]), dtype=torch.bool)
        absent[group] = False
        passes.append([replace(t._matrices, table=t._matrices.table.masked_fill(absent, 0)) for t in layer.tensors])
    return cpu.expert_rows(x, passes, ids, False, PathRules(), chunk).values


@pytest.fixture
def layer():
    return Layer(CPU, ("Q8_0", "IQ4_NL", "Q8_0"), experts=len(LOADS), width=288, inner=96)


@pytest.mark.parametrize("name", TYPES)
def test_numba_gemm_matches_its_reference_for_every_type(name):
    """The last task, panel, vector and tile are partly filled, and so is the last span where the blocks allow it."""
    rng, kind = np.random.default_rng(0), BY_NAME[name]
    columns = 608 - 608 % kind.block_weights
    raw, x = random_weights(name, (109, columns), rng), normal(rng, MANY, columns)
    weights = values_of(name, raw).double()
    expected, found = x.double() @ weights.T, linear(name, raw, x)
    assert relative_error(linear(name, raw, x, exact=True), expected) < 5e-7
    assert relative_error(found, expected) < (5e-7 if kind.is_float else 5e-4)
    if not kind.is_float:  # a few values lie so near a tie that float32 rounds them the other way
        assert relative_error(found, rounded_reference(x) @ rounded_reference(weights).T) < 3e-5


@pytest.mark.parametrize("name", ["Q8_0", "F32"])
def test_numba_gemm_gives_a_token_the_same_bits_in_any_tile(name):
    rng = np.random.default_rng(0)
    raw, x = random_weights(name, (70, 288), rng), normal(rng, 600, 288)
    expected = linear(name, raw, x)
    for tokens in range(MANY, MANY + 9):
        chosen = rng.permutation(len(x))[:tokens]
        assert torch.equal(linear(name, raw[3:], x[chosen]), expected[chosen, 3:])


def test_numba_gemm_does_not_overflow_on_tokens_that_are_parallel_to_their_rows():
    """Such sums are the largest, and one weight alone in its span has the largest code."""
    rng = np.random.default_rng(0)
    codes = np.vstack([127 * np.eye(512), np.full((1, 512), -128), rng.choice([-127, 127], (16, 512))])
    crossed = codes[np.arange(512) ^ 1]  # Winograd's sums add a weight to the next step's activation
    x = torch.from_numpy(np.vstack([codes, -codes, crossed])).float()
    expected = x.double() @ torch.from_numpy(codes).T
    assert torch.allclose(linear("Q8_0", q8_0(codes), x).double(), expected, rtol=1e-3, atol=1)


def test_numba_gemm_takes_activations_of_any_size():
    rng = np.random.default_rng(0)
    raw, sizes = random_weights("Q8_0", (40, 288), rng), 10.0 ** torch.arange(-28, 37, 2)
    x = normal(rng, len(sizes), 288) * sizes[:, None]
    x[0] = 0
    found, expected = linear("Q8_0", raw, x), x.double() @ values_of("Q8_0", raw).double().T
    assert not found[0].any()
    assert max(map(relative_error, found[1:], expected[1:])) < 1e-3


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_numba_gemm_spoils_just_the_token_or_row_that_is_not_finite(bad, exact):
    rng = np.random.default_rng(0)
    raw, x = random_weights("Q8_0", (40, 288), rng), normal(rng, MANY, 288)
    x[5, 270], raw[9, 34:36] = bad, np.array([bad], np.float16).view(np.uint8)
    spoilt = (torch.arange(MANY) == 5)[:, None] | (torch.arange(40) == 9)
    assert torch.equal(~linear("Q8_0", raw, x, exact).isfinite(), spoilt)


@pytest.mark.skipif(not psutil.POSIX, reason="needs mprotect")
def test_numba_gemm_reads_no_rows_past_the_last():
    rng, page = np.random.default_rng(0), mmap.PAGESIZE
    raw, x = random_weights("Q8_0", (3, 288), rng), normal(rng, GEMM_TOKENS, 288)
    pages = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + page), ctypes.c_size_t(page), 0) == 0
    placed = pages[page - raw.size : page].reshape(raw.shape)
    placed[:] = raw
    assert torch.equal(linear("Q8_0", placed, x), linear("Q8_0", raw, x))


def test_numba_experts_take_the_gemm_or_a_decode_steps_bits_by_their_load(layer):
    x, ids, _ = layer.uneven(LOADS)
    found = expert_rows(layer, x, ids)
    expected = expert_ffn_reference(x.double(), *layer.values, ids, torch.ones(ids.shape).double())
    busy = torch.tensor(LOADS)[ids[:, 0]] >= GEMM_TOKENS
    assert relative_error(found[busy], expected[busy]) < 1e-3
    for token in (~busy).nonzero():
        assert torch.equal(found[token], expert_rows(layer, x[token], ids[token], chunk=1))


@pytest.mark.parametrize("types", [("Q8_0", "IQ4_NL", "Q8_0"), ("F32", "Q8_0", "F16")], ids="/".join)
def test_numba_experts_give_the_same_bits_in_one_call(types):
    layer = Layer(CPU, types, experts=len(LOADS), width=288, inner=96)
    x, ids, _ = layer.uneven(LOADS)
    out, expected = torch.empty(len(x), 288), expert_rows(layer, x, ids)
    work = prefill.ExpertWork(x, out, 96, threads=2)
    for experts in ([4, 0, 2, 1, 5], [5, 1]):  # the second call finds the first one's leavings
        tokens = np.concatenate([np.flatnonzero(ids.numpy() == expert) for expert in experts])
        matrices = [replace(t._matrices, table=t._matrices.table[experts]) for t in layer.tensors]
        work.prepare(matrices, np.array(LOADS)[experts], tokens)()
        assert torch.equal(out[: len(tokens)], expected[tokens])


@pytest.mark.parametrize("chunk", [64, LONGEST_GRAPH], ids=["row loop", "gemm"])
def test_numba_experts_bits_do_not_depend_on_a_chunks_padding(chunk, layer):
    x, ids, _ = layer.uneven([chunk - 5, 5])
    padded = expert_rows(layer, x, ids, chunk=chunk)
    for tokens in (DECODE_ROWS, 20):
        assert torch.equal(expert_rows(layer, x[:tokens], ids[:tokens], chunk=chunk), padded[:tokens])


def test_numba_experts_bits_depend_on_neither_passes_nor_threads(layer, monkeypatch):
    x, ids, _ = layer.uneven(LOADS)
    ids = torch.cat([ids, torch.full_like(ids, 3)], 1)  # so some tokens are needed in both forms
    expected = expert_rows(layer, x, ids)
    assert torch.equal(expert_rows(layer, x, ids, [[4], [], [0, 2], [1, 3, 5]]), expected)
    for threads in (1, 64):  # the work is divided for so many, however many there are
        monkeypatch.setattr(workers, "count", lambda threads=threads: threads)
        assert torch.equal(expert_rows(layer, x, ids), expected)


@pytest.mark.parametrize("gemm_from", [16, 76])
@pytest.mark.parametrize("threads", [1, 12, 500])
def test_a_divided_span_still_takes_the_gemm(threads, gemm_from):
    for length in range(1, 1100):
        pieces = prefill._divided(np.array([[7, 5, 5 + length]]), 1, threads, gemm_from)
        assert sorted(route for _, begin, end in pieces for route in range(begin, end)) == list(range(5, 5 + length))
        assert (pieces[:, 2] - pieces[:, 1]).min() >= min(length, gemm_from)
