"""The matmuls of a decode step, in both forms. Without an NVIDIA card, the matrix unit's instruction is emulated."""

import numpy as np
import pytest
import torch

from strata_triton import device as devices
from strata_triton.kernels import gpu, tiles
from strata_triton.kernels.activation import CLAMPED, GELU, SILU, Glu, capped
from strata_triton.kernels.epilogue import PLAIN_FORM, EpilogueForm
from strata_triton.kernels.expert_shape import Arriving
from strata_triton.kernels.gpu import matmul
from strata_triton.kernels.gpu.cast import Activations
from strata_triton.kernels.gpu.ffn import RowForm
from strata_triton.kernels.parity import hybrids, recurrent
from strata_triton.kernels.parity.activations import ActivateAndCast, Choose, Norm
from strata_triton.kernels.parity.attention import Attend
from strata_triton.kernels.parity.caches import HeadMatmul
from strata_triton.kernels.parity.weights import Dense, Experts, Stacked
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.router import Routing
from strata_triton.kernels.tiles import fragment_tile
from strata_triton.kernels.tuning.problems import MATVEC, Choice, Product
from tests.support.blocks import random_tensor, relative_error
from tests.support.patching import forget_the_card


@pytest.fixture
def matrix_unit(triton_device, monkeypatch):
    if triton_device.type == "cpu":
        tile = fragment_tile(8, 32, 8)
        monkeypatch.setattr(devices, "has_warp_products", lambda device: True)
        monkeypatch.setattr(matmul, "choose", lambda *_: Choice(MATVEC, tile))
    elif not tiles.uses_fragments(triton_device):
        pytest.skip("this card has no such unit")
    forget_the_card()
    yield triton_device
    forget_the_card()


@pytest.fixture(params=["triton_device", "matrix_unit"])
def either_form(request):
    return request.getfixturevalue(request.param)


def on_experts(types, rows, columns, fan_out, *tile, form=PLAIN_FORM):
    return Experts(Product(types, rows, columns), Choice(MATVEC, fragment_tile(8, *tile)), False, 3, fan_out, form)


@pytest.mark.parametrize(
    "check",
    [
        Stacked((("Q4_K", 20), ("F32", 1), ("IQ2_XS", 8)), 256, 32, exact=False),
        Stacked((("IQ4_NL", 17), ("BF16", 3)), 32 * 37, 20, exact=False),  # the last step is short, and the last warp
        Stacked((("F32", 8),), 32 * 70, 8, exact=False),  # too long to be held in registers
        on_experts(("IQ3_XXS", "Q4_K"), 40, 256, 2, 16, 4),  # the rows end inside a group
        on_experts(("IQ2_S", "IQ2_S"), 16, 256, 2, 16, 8),  # on a card, these two codebooks go to shared memory
        on_experts(("IQ3_S", "IQ3_S"), 16, 256, 2, 32, 8),
        on_experts(("Q5_1",), 40, 160, 1, 32, 8),
        on_experts(("Q4_0",), 16, 288, 1, 16, 4),  # three steps, all held in registers
        on_experts(("Q8_0",), 16, 544, 1, 16, 4),  # and too many for that
        on_experts(("MXFP4",) * 2, 40, 64, 2, 16, 4, form=EpilogueForm(CLAMPED, (True, False), (True, True))),
        on_experts(("Q8_0",) * 2, 20, 64, 2, 32, 4, form=EpilogueForm(capped(4, 25), (False, True))),
        on_experts(("MXFP4",), 20, 32 * 18, 1, 16, 16, form=EpilogueForm(SILU, (True, False), (True, False))),
        Dense(Product(("Q8_0",), 20, 160), Choice(MATVEC, fragment_tile(16, 16, 4)), False, 20, cast=True, cast_run=8),
        ActivateAndCast(600, GELU, RowForm(torch.float16, 4, 8)),
        Choose(12, 2, 80, 0, 40, True, False, Routing(True, True, 2.5, 4, 2), (False, True), gated=False),
        HeadMatmul("Q8_0", 3, 40, 96, 128, 72, torch.float16, False, True),
        HeadMatmul("Q4_K", 3, 32, 256, 256, 32, torch.float32, False, True),  # this one also stores fragments
        hybrids.SharedExpert(False, "IQ4_NL", 24, 160, (5, 3)),
        hybrids.ReadStreams(False, 3, 128, 40, (("BF16", 40), ("F32", 3)), "F16"),
        hybrids.ReadStreams(False, 1, 32 * 70, 32, (("Q8_0", 32),), "Q8_0"),  # the last split is short
        Choose(8, 2, 88, 0, 40, True, False),
    ],
    ids=str,
)
def test_a_matmul_on_the_matrix_unit(check, matrix_unit):
    verdict = check.run(matrix_unit)
    assert not verdict.fault and 1e-5 < verdict.error < 6e-4


@pytest.mark.parametrize(
    "check",
    [
        Norm(256, (5, 3)),
        hybrids.WriteStreams(True, 2, 192, True),
        Attend(4, 2, 32, torch.float16, False, True),
        recurrent.Delta(1, 4, 32, 4, True, True, True),
    ],
    ids=str,
)
def test_a_kernel_stores_its_result_as_fragments_too(check, matrix_unit):
    results = check.case(matrix_unit, np.random.default_rng(0)).kernels()
    assert any(Activations(result).casts for result in results)
    assert not check.run(matrix_unit).fault


def test_stored_fragments_give_the_bits_of_a_cast(matrix_unit):
    """A peer gets only the float32 rows, and casts them itself."""
    rng = np.random.default_rng(0)
    weights, _ = random_tensor("Q8_0", (16, 256), matrix_unit, rng)
    branch = torch.from_numpy(rng.standard_normal((3, 256), np.float32)).to(matrix_unit)
    x = gpu.add_norm(torch.zeros_like(branch), branch, 1.0, torch.logspace(-7, 1, 256).to(matrix_unit), 1e-6)
    assert torch.equal(*(gpu.linear(rows, [weights._matrices], False) for rows in (x, x.clone())))


def test_a_tall_matrix_gives_each_token_the_same_exact_bits(triton_device):
    """A lane then holds two rows. The first of its four tokens takes other code than the rest."""
    rng = np.random.default_rng(0)
    weights, _ = random_tensor("Q4_K", (8200, 512), triton_device, rng)
    x = torch.from_numpy(rng.standard_normal((1, 512), np.float32)).to(triton_device)
    first, *others = gpu.linear(x.repeat(4, 1), [weights._matrices], True, 1)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_shared_experts_keep_each_tokens_bits_at_any_size(size, either_form):
    rng = np.random.default_rng(0)
    shapes = {"Q4_0": (3, 64, 128), "Q8_0": (3, 64, 128), "IQ4_NL": (3, 128, 64)}
    tensors, values = zip(
        *(random_tensor(name, shape, either_form, rng) for name, shape in shapes.items()), strict=True
    )
    x = size * torch.from_numpy(rng.standard_normal((11, 128), np.float32))
    ids = torch.from_numpy(np.stack([rng.permutation(3)[:2] for _ in x])).int()
    ids[:, 0], weights = 1, torch.ones(ids.shape)  # one expert has more routes than a program takes, and some twice

    def layer(rows):
        inputs, parts = [part[rows].to(either_form) for part in (x, ids, weights)], [part._matrices for part in tensors]
        results = gpu.expert_rows(inputs[0], [parts], inputs[1], False, PathRules(), 1)
        return gpu.combine(results, *inputs[1:], 3).cpu()

    together = layer(slice(None))
    expected = matmul.expert_ffn_reference(x.double(), *(part.double() for part in values), ids, weights.double())
    assert relative_error(together, expected) < 2e-3
    assert all(torch.equal(together[row], layer(slice(row, row + 1))[0]) for row in (0, 10))


@pytest.mark.parametrize(
    ("arrival", "expected"), [(None, [False]), ("down", [True]), ("after the hits", [False, True])]
)
def test_down_is_told_if_its_weights_may_still_be_arriving(arrival, expected, triton_device, monkeypatch):
    """Otherwise it reads them before the kernel ahead of it has ended."""
    told, rng = [], np.random.default_rng(0)
    monkeypatch.setattr(matmul, "multiply", lambda x, weights, up, routes, *_: up or told.append(routes.is_arriving))
    parts = [random_tensor("Q8_0", (3, 64, 64), triton_device, rng)[0]._matrices] * 3
    missed = torch.tensor([1, 1, 2, 0], device=triton_device) if arrival == "after the hits" else None
    x, ids = torch.zeros(2, 64, device=triton_device), torch.tensor([[0], [2]], dtype=torch.int32, device=triton_device)
    gpu.expert_rows(x, [parts], ids, False, PathRules(), 1, arrival and Arriving(lambda: None, None, missed))
    assert told == expected


def test_a_dense_row_keeps_its_bits_in_any_place(either_form):
    rng = np.random.default_rng(0)
    weights, _ = random_tensor("Q6_K", (24, 512), either_form, rng)
    x = torch.from_numpy(rng.standard_normal((18, 512), np.float32)).to(either_form)
    together = gpu.linear(x, [weights._matrices], False, 1)
    for row in (0, 7, 15, 17):
        assert torch.equal(together[row], gpu.linear(x[row : row + 1].clone(), [weights._matrices], False, 1)[0])


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_a_dense_ffn_keeps_each_tokens_bits_at_any_size(size, either_form):
    rng, shapes = np.random.default_rng(0), [(160, 32), (160, 32), (32, 160)]
    tensors, (gate, up, down) = zip(*(random_tensor("Q8_0", shape, either_form, rng) for shape in shapes), strict=True)
    *gate_and_up, stored = (tensor._matrices for tensor in tensors)
    x = size * torch.from_numpy(rng.standard_normal((10, 32), np.float32))
    together, alone = (gpu.dense_ffn(rows.to(either_form), gate_and_up, stored, Glu(), False, 1) for rows in (x, x[9:]))
    expected = (torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
    assert relative_error(together, expected) < 2e-3 and torch.equal(together[9:], alone)
