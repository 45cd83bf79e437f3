"""Cases that the checks of `parity`, which `doctor`'s tests run, do not reach."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quants

from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.gpu import attention, indexer
from strata_triton.kernels.heads import HeadNorms, RopeTable
from strata_triton.kernels.hybrids import Convolution, DeltaRule, Indexer, Selection, ring_slots, update_shape
from strata_triton.kernels.parity.check import moved
from strata_triton.kernels.parity.memory import SampleSequences, sample_cache
from strata_triton.kernels.parity.weights import Dense
from strata_triton.kernels.reference import indexer as indexer_reference
from strata_triton.kernels.reference import recurrent
from strata_triton.kernels.sequences import PAGE, Region, regions_of
from strata_triton.kernels.tiles import Tile, gemm_tile
from strata_triton.kernels.tuning.problems import Choice, Product
from tests.support.blocks import relative_error


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def on(device, *arguments):
    return [moved(argument, device) for argument in arguments]


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-5), (False, 2e-3)])
@pytest.mark.parametrize(
    ("rate", "repeated"),
    [(-1e-3, True), (-300.0, False)],
    ids=["one key over and over, at full strength", "a state that fades at once"],
)
def test_delta_rule_from_the_start_over_stale_state(rate, repeated, exact, tolerance, device):
    size, channels = 32, 3 * 32
    projected = torch.randn(70, channels + size + 2)
    if repeated:
        projected[:, size : 2 * size], projected[:, -2] = projected[0, size : 2 * size], 9
    ring, stale = regions_of([((ring_slots(3), channels), torch.float32), ((1, size, size), torch.float32)])
    convolution, sequences = Convolution(torch.randn(4, channels), ring), SampleSequences.of([(0, 70)], stale.end)
    rule = DeltaRule(
        convolution,
        torch.tensor([[rate], [0.0]]),
        torch.randn(size),
        1e-6,
        True,
        stale,
        torch.zeros(1, *update_shape(1, size)),
    )
    given = on(device, projected, rule, sequences, exact)
    found = kernels_for(device).delta_rule(*given)
    assert relative_error(found, recurrent.delta_rule(projected, rule, sequences, exact)) < tolerance
    assert relative_error(given[2].states(stale), sequences.states(stale)) < tolerance


@pytest.mark.parametrize("keys", ["random", "zeros", "nan"])
def test_the_choice_among_more_blocks_than_a_program_holds(keys, triton_device, monkeypatch):
    monkeypatch.setattr(indexer, "select_block", lambda device, is_decode: (128, 128))
    monkeypatch.setattr(indexer, "SCORE_BYTES", 2 * 4 * 384)  # two tokens at a time
    layer_indexer = Indexer(None, Region(0, (1, PAGE // 2, 16)), None, 2, 150)
    sequences = SampleSequences.of([(700, 10)], page_bytes=layer_indexer.keys.end)
    if keys != "nan":
        sequences.all_runs()[0].write(layer_indexer.keys, 0, torch.randn(1, 355, 16).round() * (keys == "random"), 2)
    arguments = torch.randn(10, 2, 16).round(), layer_indexer, sequences, 7, 760
    found = indexer.choose_blocks(*on(triton_device, *arguments)).blocks.cpu()
    assert torch.equal(found, indexer_reference.choose_blocks(*arguments).blocks)  # with NaN too, the blocks must exist


@pytest.mark.parametrize("tokens", [2, 11])
def test_sparse_attention_reads_only_its_blocks(tokens, device):
    start, blocks = 40, torch.tensor([[1, 4, 8], [0, 4, 9]], dtype=torch.int32)
    cache = sample_cache(2, 32, torch.float32)
    sequences = SampleSequences.of([(start, tokens)], page_bytes=cache.values.end)
    (run,) = sequences.all_runs()
    cache.write(run, 0, *torch.randn(2, 2, 60, 32))
    queries, gates = torch.randn(tokens, 4, 32), torch.randn(tokens, 8, 32)[:, 1::2]
    arguments = [queries, cache, sequences, 0.2, gates, Selection(blocks, 4)]
    expected = attention.attend_reference(*arguments)[-2:]
    for first, end in [(8, 16), (20, 32)]:  # a mask over all keys would let these through
        cache.write(run, first, *torch.full((2, 2, end - first, 32), torch.nan))
    assert relative_error(kernels_for(device).attend(*on(device, *arguments))[-2:], expected) < 2e-6


@pytest.mark.parametrize("tokens", [3, 12])
def test_an_8_bit_cache_holds_q8_0_and_attention_reads_it(tokens, device):
    backend, projected = kernels_for(device), torch.randn(tokens, 4 * 64) * torch.logspace(-1, 0, 4 * 64)
    projected[0, -32:] = 0
    cache = sample_cache(1, 64, torch.float16, is_coded=True)
    sequences = SampleSequences.of([(0, tokens)], page_bytes=cache.value_scales.end)
    rope_table, norms = RopeTable.build(20, 16, 1e4, False, "cpu"), HeadNorms(torch.ones(2, 64), 1e-6)
    *given, cache, start = on(device, projected, norms, rope_table, cache, sequences)
    queries = backend.rotate_and_cache(*given, cache, start)
    found, sequences = backend.attend(queries, cache, start, 0.1), moved(start, "cpu")
    codes, scales = (
        sequences.all_runs()[0].read(part, tokens)[0].numpy() for part in (cache.values, cache.value_scales)
    )

    blocks = quants.quantize(projected[:, -64:].numpy(), GGMLQuantizationType.Q8_0).reshape(tokens, 2, 34)
    assert np.array_equal(codes, blocks[..., 2:].view(np.int8).reshape(tokens, 64))
    assert np.array_equal(scales, blocks[..., :2].view(np.float16)[..., 0])
    assert relative_error(found, attention.attend_reference(queries.cpu(), cache, sequences, 0.1)) < 6e-4


def test_an_8_bit_cache_does_not_hide_a_nan(device):
    backend, projected = kernels_for(device), torch.randn(1, 3 * 32)
    projected[0, -5] = torch.nan
    cache = sample_cache(1, 32, torch.float16, is_coded=True)
    sequences = SampleSequences.of([(0, 1)], page_bytes=cache.value_scales.end)
    *given, cache, start = on(device, projected, None, RopeTable.build(4, 16, 1e4, False, "cpu"), cache, sequences)
    assert not backend.attend(backend.rotate_and_cache(*given, cache, start), cache, start, 0.1).isfinite().all()


@pytest.mark.parametrize("cast", [False, True])
def test_a_dense_matmul_on_staged_weights(cast, triton_device):
    verdict = Dense(Product(("Q8_0",), 40, 160), Choice("xmx-staged", Tile(16, 32, 2, 4)), False, 48, 4, cast).run(
        triton_device
    )
    assert verdict.error < 6e-4


@pytest.mark.parametrize("cast", [False, True])
def test_a_dense_matmul_split_along_its_columns(cast, triton_device):
    choice = Choice("xmx", gemm_tile(triton_device, exact=False), splits=4)
    verdict = Dense(Product(("BF16",), 20, 1024), choice, False, 28, 4, cast).run(triton_device)
    assert verdict.error < 6e-4
