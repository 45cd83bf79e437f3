"""Every prompt path against float64."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from strata_triton import device as devices
from strata_triton.kernels import gpu
from strata_triton.kernels.formats import unpack
from strata_triton.kernels.gpu import gemm, matmul, matvec, operands, staging
from strata_triton.kernels.gpu.matmul import expert_ffn_reference
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tuning.candidates import candidates
from strata_triton.kernels.tuning.problems import DECODE_STEPS, PROMPTS, Choice, Problem, Product
from tests.support.blocks import TYPES, relative_error
from tests.support.layer import PATHS, Layer

every_path = pytest.mark.parametrize("path", PATHS)
UNEVEN = [1, 0, 33]  # one route, none, and one more than a tile


@pytest.mark.parametrize("name", TYPES)
def test_every_type_with_uneven_routing(name, triton_device):
    layer = Layer(triton_device, (name,) * 3, experts=3, width=256, inner=256)
    inputs = layer.uneven(UNEVEN)
    for path in PATHS:
        layer.check(*inputs, path=path)


@pytest.mark.parametrize("down", ["IQ4_NL", "Q2_0"])
@pytest.mark.parametrize("gate_up", ["IQ3_XXS", "IQ3_S", "IQ2_S", "IQ4_XS"])
def test_1365_rows_of_flash_nexts_shapes(gate_up, down, triton_device):
    if triton_device.type == "cpu":
        pytest.skip("needs a GPU")
    loads = [0, 1, 2, 7, 15, 16, 17, 31, 33, 0, 47, 49, 64, 65, 95, 97, 129, 257, 440]
    layer = Layer(triton_device, (gate_up, gate_up, down), experts=len(loads), width=2560, inner=640)
    inputs = layer.uneven(loads)
    assert len(inputs[0]) == 1365
    for path in PATHS:
        layer.check(*inputs, path=path)
        assert torch.equal(layer.run(*inputs, path=path), layer.run(*inputs, path=path))


@triton.jit
def _iq3_s_with_a_wrong_index(record, head, codebook, PTX: tl.constexpr):
    codes = unpack.signed(unpack.grid_pairs(record, codebook, 33, 9, 4, PTX), record[0], PTX)  # they start at bit 32
    return codes, unpack.low_half(head) * (unpack.step(record, 104, 4) + 0.5)


@every_path
def test_a_decoder_with_a_wrong_index_fails(path, triton_device, monkeypatch):
    layer = Layer(triton_device, ("IQ3_S", "Q8_0", "Q8_0"), experts=1, width=256, inner=32)
    inputs = layer.uneven([3])
    layer.check(*inputs, path=path)
    monkeypatch.setattr(operands, "format_of", operands.format_of.__wrapped__)
    monkeypatch.setattr(operands.decoders, "iq3_s", _iq3_s_with_a_wrong_index)
    with pytest.raises(AssertionError, match="relative error"):
        layer.check(*inputs, path=path)


@every_path
def test_more_experts_than_the_staging_buffer_and_the_same_bits_twice(path, triton_device):
    layer = Layer(triton_device, ("Q4_0",) * 3, experts=21, width=32, inner=32)
    x, ids, routing_weights = layer.inputs(30)
    ids[ids == 4] = 5
    layer.check(x, ids, routing_weights, path=path)
    assert torch.equal(layer.run(x, ids, routing_weights, path=path), layer.run(x, ids, routing_weights, path=path))


@pytest.mark.parametrize("path", ["xmx-staged", "onemkl"])
@pytest.mark.parametrize(
    ("types", "width", "inner", "tokens"),
    [
        pytest.param(("IQ3_S", "IQ2_XS", "Q2_0"), 256, 320, 1, id="three types, one token"),
        pytest.param(("Q8_0", "Q5_0", "IQ4_NL"), 288, 160, 21, id="odd numbers of groups"),
        pytest.param(("F32", "BF16", "F16"), 50, 97, 21, id="float rows that end inside a group"),
    ],
)
def test_awkward_shapes(types, width, inner, tokens, path, triton_device):
    layer = Layer(triton_device, types, experts=2, width=width, inner=inner)
    layer.check(*layer.inputs(tokens), path=path)


@every_path
@pytest.mark.parametrize(("size", "gain"), [(1e-6, 1), (1e6, 1), (1, 1e-3), (1, 300)])
def test_extreme_activations_and_weights(size, gain, path, triton_device):
    layer = Layer(triton_device, ("Q4_0",) * 3, experts=2, gain=gain)
    x, ids, routing_weights = layer.inputs(5)
    layer.check(x * size, ids, routing_weights, path=path)


@every_path
def test_a_bad_token_spoils_only_itself(path, triton_device):
    layer = Layer(triton_device, ("Q4_0",) * 3, experts=2)
    x, ids, routing_weights = (part.to(triton_device).contiguous() for part in layer.inputs(12))
    x[1, 7], x[2, 0], ids[3, 0] = torch.nan, torch.inf, 99
    found = gpu.expert_ffn(
        x, *(tensor._matrices for tensor in layer.tensors), ids, routing_weights, False, PathRules(path)
    )
    assert (
        found.isfinite().any(1).tolist() == found.isfinite().all(1).tolist() == [t not in (1, 2, 3) for t in range(12)]
    )


@every_path
def test_exact_precision(path, triton_device):
    layer = Layer(triton_device, ("Q4_1", "IQ4_NL", "Q8_0"), experts=2)
    x, ids, routing_weights = layer.inputs(12)
    moved = [part.to(triton_device).contiguous() for part in (x, ids, routing_weights)]
    found = gpu.expert_ffn(moved[0], *(tensor._matrices for tensor in layer.tensors), *moved[1:], True, PathRules(path))
    assert relative_error(found, expert_ffn_reference(x.double(), *layer.values, ids, routing_weights.double())) < 2e-6


@every_path
def test_the_cpu_takes_any_path_name(path):
    layer = Layer(torch.device("cpu"))
    inputs = layer.inputs(12)
    assert torch.equal(layer.run(*inputs, path=path), layer.run(*inputs))


def every_candidate(family):
    """List a family's candidates, without the tiles that differ only in what the interpreter ignores."""
    shapes = [Product(("Q4_1",) * 2, 640, 2560), Product(("Q8_0",), 2560, 640), Product(("F16",), 64, 64)]
    problems = [Problem(product, bucket) for product in shapes for bucket in (DECODE_STEPS, *PROMPTS)]
    choices = [choice for problem in problems for choice in candidates(family, problem)]
    return list({(path, *tile[: 4 if path == "matvec" else 3]): (path, tile) for path, tile, _ in choices}.values())


@pytest.mark.parametrize("family", ["battlemage", "hopper", "cuda", "rocm"])
def test_each_vendors_candidates(family, triton_device, monkeypatch):
    layer = Layer(triton_device, ("Q4_1", "Q2_0", "Q8_0"), experts=1, width=64, inner=32)
    monkeypatch.setattr(gemm, "fragment_run", lambda device: 4 if family == "cuda" else 2)
    for path, tile in every_candidate(family):
        monkeypatch.setattr(matmul, "choose", mock.Mock(return_value=Choice(path, tile._replace(registers=0))))
        layer.check(*layer.uneven([1 if path == "matvec" else tile.tokens + 1]))


@pytest.mark.parametrize("name", ["IQ1_M", "IQ2_S", "IQ3_XXS", "IQ4_XS", "Q4_K", "MXFP4"])
def test_the_portable_intrinsics_give_the_bits_of_the_ptx_ones(name, triton_device, monkeypatch):
    if not devices.is_nvidia(triton_device):
        pytest.skip("needs an NVIDIA GPU")
    layer = Layer(triton_device, (name,) * 3, experts=3, width=256, inner=256)
    many, one = layer.uneven(UNEVEN), layer.inputs(1)
    with_ptx = [layer.run(*many, path=path) for path in PATHS]
    for module in (gemm, matvec, staging):
        monkeypatch.setattr(module, "uses_ptx", lambda device: False)
    assert all(map(torch.equal, [layer.run(*many, path=path) for path in PATHS], with_ptx))
    layer.check(*one)  # its float16 sums may be contracted in another order
