from dataclasses import replace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels import QuantTensor, expert_ffn, gpu
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.formats.samples import random_blocks, values_of
from strata_triton.kernels.gpu.matmul import expert_ffn_reference, linear_reference
from strata_triton.kernels.paths import PathRules
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES, random_tensor, relative_error
from tests.support.layer import Layer, tolerance

FEW, MANY = 2, 21  # tokens for the mat-vec and for the GEMM
both_kernels = pytest.mark.parametrize("tokens", [FEW, MANY])


@pytest.mark.parametrize("name", TYPES)
def test_every_type(name, device):
    layer = Layer(device, (name,) * 3, experts=2, width=256, inner=256)
    layer.check(*layer.inputs(1))
    layer.check(*layer.inputs(MANY))


@pytest.mark.parametrize("name", TYPES)
def test_dense_layers_are_exact_on_request(name, device):
    rng = np.random.default_rng(0)
    tensor, values = random_tensor(name, (45, 512), device, rng)
    for tokens in (FEW, MANY):
        x = torch.from_numpy(rng.standard_normal((tokens, 512), np.float32))
        found = kernels_for(device).linear(x.to(device), [tensor._matrices], exact=True)
        assert relative_error(found, linear_reference(x.double(), values)) < 2e-6


@both_kernels
@pytest.mark.parametrize(
    ("types", "width", "inner"),
    [
        pytest.param(("IQ3_S", "IQ2_XS", "Q2_0"), 256, 320, id="three types"),
        pytest.param(("F16", "Q4_K", "Q5_1"), 256, 32, id="floats beside blocks"),
        pytest.param(("Q8_0", "Q5_0", "IQ4_NL"), 288, 160, id="odd numbers of groups"),
        pytest.param(("F32", "BF16", "F16"), 50, 97, id="float rows that end inside a group"),
    ],
)
def test_mixed_types_and_awkward_rows(types, width, inner, tokens, device):
    layer = Layer(device, types, experts=2, width=width, inner=inner)
    layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("tokens", [FEW, 150])
def test_every_token_on_one_expert_with_repeated_ids(tokens, device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(tokens)
    layer.check(x, torch.full_like(ids, 2, dtype=torch.int32), routing_weights)


@both_kernels
def test_more_than_512_experts_most_of_them_idle(tokens, device):
    layer = Layer(device, experts=530, width=32, inner=32)
    x, ids, routing_weights = layer.inputs(tokens)
    layer.check(x, torch.tensor([0, 255, 512, 529])[ids % 4], routing_weights)


@both_kernels
@pytest.mark.parametrize("size", [1e-6, 3e3, 1e6])
def test_values_outside_the_range_of_float16(size, tokens, device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(tokens)
    expected = layer.check(x * size, ids, routing_weights)
    assert not 1e-7 < expected.abs().max() < 65504


@both_kernels
def test_one_huge_token_does_not_drown_the_others(tokens, device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(tokens)
    x[0] *= 1e7
    expected = expert_ffn_reference(x.double(), *layer.values, ids, routing_weights.double())
    assert relative_error(layer.run(x, ids, routing_weights)[1:], expected[1:]) < tolerance(device)


@both_kernels
@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ1_S", "Q4_K"])
def test_subnormal_scales(name, tokens, device):
    rng = np.random.default_rng(0)
    raw = random_blocks(name, (16, 256), lambda n: rng.integers(1, 4, n) * 2.0**-24, rng)
    tensor = QuantTensor.from_bytes(raw, BY_NAME[name].number, (16, 256), device)
    x = torch.from_numpy(rng.standard_normal((tokens, 256), np.float32))
    found = kernels_for(device).linear(x.to(device), [tensor._matrices], exact=False)
    assert relative_error(found, linear_reference(x.double(), values_of(name, raw).double())) < tolerance(device) / 2


@both_kernels
def test_experts_past_4_gib(tokens, device, tmp_path):
    if device.type == "cpu" and kernels_for(device) is gpu:
        pytest.skip("the interpreter would take hours to repack 4 GiB")
    experts, side = 4100, 512
    layer = Layer(device, ("F32",) * 3, experts=2, width=side, inner=side)
    sparse = np.memmap(tmp_path / "experts", np.float32, "w+", shape=(experts, side, side))
    sparse[[1, experts - 1]] = layer.values[0].numpy()
    large = QuantTensor.from_bytes(sparse.view(np.uint8), 0, sparse.shape, device)
    x, ids, routing_weights = layer.inputs(tokens)
    far = torch.tensor([1, experts - 1], dtype=torch.int32)[ids]
    found = expert_ffn(x.to(device), large, large, large, far.to(device), routing_weights.to(device))
    assert (
        relative_error(found, expert_ffn_reference(x.double(), *[layer.values[0]] * 3, ids, routing_weights.double()))
        < 3e-3
    )


@both_kernels
def test_experts_are_found_through_the_table(tokens, device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(tokens)
    before = layer.run(x, ids, routing_weights)
    layer.tensors = [replace(t, _matrices=replace(t._matrices, table=t._matrices.table.flip(0))) for t in layer.tensors]
    assert torch.equal(layer.run(x, 3 - ids, routing_weights), before)


def test_a_token_gets_the_same_bits_in_any_verify_batch(device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(8, used=1)
    assert torch.equal(layer.run(x, ids, routing_weights)[5:6], layer.run(x[5:6], ids[5:6], routing_weights[5:6]))


def test_forced_gemm_half_inputs_and_strided_arguments(device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(6)
    layer.check(x.half()[::2], ids[::2], routing_weights.half()[::2], path="xmx")


@both_kernels
def test_nan_is_not_lost(tokens, device):
    layer = Layer(device)
    x, ids, routing_weights = layer.inputs(tokens)
    x[1, 7] = torch.nan
    assert layer.run(x, ids, routing_weights).isnan().all(1).tolist() == [token == 1 for token in range(tokens)]


@both_kernels
def test_an_id_out_of_range_makes_its_token_nan_in_the_triton_kernels(tokens, triton_device):
    layer = Layer(triton_device)
    x, ids, routing_weights = (part.to(triton_device).contiguous() for part in layer.inputs(tokens))
    ids[1] = torch.tensor([-1, 1 << 40])
    found = gpu.expert_ffn(x, *(tensor._matrices for tensor in layer.tensors), ids, routing_weights, False, PathRules())
    assert found.isnan().any(1).tolist() == [token == 1 for token in range(tokens)]


def test_no_tokens(device):
    layer = Layer(device)
    assert layer.run(*layer.inputs(0)).shape == (0, 64)


def test_bad_arguments():
    layer = Layer(torch.device("cpu"))
    x, ids, routing_weights = layer.inputs(3)
    for arguments, message in [
        ((x[:, :32], ids, routing_weights), r"x \[3, 32\]"),
        ((x, ids[:2], routing_weights[:2]), r"ids \[2, 2\]"),
        ((x, ids, routing_weights[:, :1]), r"weights \[3, 1\]"),
        ((x, ids.float(), routing_weights), "int32 or int64"),
        ((x.int(), ids, routing_weights), "floating point"),
        ((x, ids + 4, routing_weights), "from 0 to 3"),
        ((x, ids - 4, routing_weights), "from 0 to 3"),
    ]:
        with pytest.raises(st.StrataError, match=message):
            layer.run(*arguments)
    with pytest.raises(st.StrataError, match="'auto', 'xmx', 'xmx-staged', 'onemkl'"):
        layer.run(x, ids, routing_weights, path="cublas")
    with pytest.raises(st.StrataError, match="gate must be a QuantTensor"):
        expert_ffn(x, *layer.values, ids, routing_weights)
