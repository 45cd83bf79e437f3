from dataclasses import replace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels import QuantTensor, expert_ffn, gpu
from strata_triton.kernels.activation import CLAMPED, GELU, SILU, Glu, capped
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.epilogue import Epilogue
from strata_triton.kernels.formats.samples import random_blocks, values_of
from strata_triton.kernels.gpu.matmul import expert_ffn_reference, linear_reference
from strata_triton.kernels.paths import PathRules
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES, random_tensor, relative_error
from tests.support.layer import PATHS, Layer, tolerance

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


def soft_cap(values, cap):
    return cap * torch.tanh(values / cap)


FORMULAS = {
    SILU: lambda g, u: g / (1 + torch.exp(-g)) * u,
    GELU: lambda g, u: g / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    CLAMPED: lambda g, u: g.clamp(max=7) / (1 + torch.exp(-1.702 * g.clamp(max=7))) * (u.clamp(-7, 7) + 1),
    capped(4, 25): lambda g, u: soft_cap(g, 4) / (1 + torch.exp(-g)) * soft_cap(u, 25),
}


class WithEpilogue:
    """A layer whose products pass the activations' limits. `scaled` and `biased` name the parts that have those."""

    def __init__(self, layer, activation, scaled=(0, 1, 2), biased=(0, 1, 2), gain=1.0):
        self.layer, self.activation, draws = layer, activation, torch.Generator().manual_seed(0)
        self.scales, self.biases = [None] * 3, [None] * 3
        for part in scaled:
            self.scales[part] = (4 + 4 * torch.rand(len(layer.values[part]), generator=draws)) / gain
        for part in biased:
            self.biases[part] = 3 * torch.randn(layer.values[part].shape[:2], generator=draws)
        constants = ([c if c is None else c.to(layer.device) for c in kind] for kind in (self.scales, self.biases))
        self.parts = Epilogue(activation, *constants).attach([tensor._matrices for tensor in layer.tensors])

    def expected(self, x, ids, routing_weights):
        def product(part, rows):
            sums = torch.einsum("tkrc,tkc->tkr", self.layer.values[part][ids], rows)
            sums = sums if self.scales[part] is None else sums * self.scales[part][ids, None]
            return sums if self.biases[part] is None else sums + self.biases[part][ids]

        rows = x.double()[:, None].expand(-1, ids.shape[1], -1)
        hidden = FORMULAS[self.activation](product(0, rows), product(1, rows))
        return (product(2, hidden) * routing_weights[:, :, None]).sum(1)

    def run(self, x, ids, routing_weights, exact=False, path="auto"):
        x, ids, routing_weights = (part.to(self.layer.device).contiguous() for part in (x, ids, routing_weights))
        return kernels_for(x.device).expert_ffn(x, *self.parts, ids, routing_weights, exact, PathRules(path))

    def error(self, tokens, **options):
        inputs = self.layer.inputs(tokens)
        return relative_error(self.run(*inputs, **options), self.expected(*inputs))


@both_kernels
@pytest.mark.parametrize("activation", FORMULAS, ids=str)
def test_each_activation_with_scales_and_biases_is_exact_on_request(activation, tokens, device):
    layer = WithEpilogue(Layer(device, ("F32",) * 3, experts=3, width=50, inner=97), activation)
    assert layer.error(tokens, exact=True) < 2e-6


@pytest.mark.parametrize("tokens", [FEW, MANY, 70])  # the last takes the CPU's GEMM
@pytest.mark.parametrize(("scaled", "biased"), [((0, 2), (1,)), ((1,), (0, 2))])
def test_each_part_has_its_own_scales_and_biases(scaled, biased, tokens, device):
    layer = WithEpilogue(Layer(device, experts=3), CLAMPED, scaled, biased)
    assert layer.error(tokens) < tolerance(device)


@pytest.mark.parametrize("path", PATHS)
def test_the_epilogue_of_each_path_with_weights_as_large_as_nvfp4s(path, triton_device):
    """Before their scales, the sums of rows that agree with the weights in sign pass float16."""
    layer = WithEpilogue(Layer(triton_device, ("Q8_0",) * 3, experts=3, width=128, gain=1e4), capped(4, 25), gain=1e4)
    x, ids, routing_weights = layer.layer.inputs(MANY)
    x[0] = layer.layer.values[0][ids[0, 0], 0].sign()
    assert layer.layer.values[0][ids[0, 0], 0].abs().sum() > 65504
    found = layer.run(x, ids, routing_weights, path=path)
    assert relative_error(found, layer.expected(x, ids, routing_weights)) < tolerance(triton_device)


def test_the_soft_caps_keep_small_values_precise(device):
    layer = WithEpilogue(Layer(device, ("F32",) * 3, experts=2), capped(4, 25), biased=(), gain=1e4)
    assert layer.error(FEW, exact=True) < 2e-6


@pytest.mark.parametrize("activation", [CLAMPED, capped(4, 25)], ids=str)
def test_a_limit_does_not_lose_nan_and_a_row_keeps_its_bits(activation, device):
    layer = WithEpilogue(Layer(device, ("F32",) * 3, experts=2), activation)
    x, ids, routing_weights = layer.layer.inputs(3)
    x[1, 7] = torch.nan
    found = layer.run(x, ids, routing_weights)
    assert found.isnan().all(1).tolist() == [False, True, False]
    assert torch.equal(found[2:], layer.run(x[2:], ids[2:], routing_weights[2:]))


@both_kernels
@pytest.mark.parametrize(
    ("activation", "types", "inner", "size", "exact"),
    [
        (SILU, ("Q8_0", "Q8_0", "Q4_0"), 288, 1e6, False),
        (GELU, ("Q8_0", "F16", "F16"), 72, 1e-6, False),
        (GELU, ("F32", "F32", "F32"), 601, 2.0, True),
    ],
    ids=["large", "small", "exact"],
)
def test_a_dense_ffn(activation, types, inner, size, exact, tokens, device):
    rng, shapes = np.random.default_rng(0), [(inner, 64), (inner, 64), (64, inner)]
    tensors, (gate, up, down) = zip(*map(random_tensor, types, shapes, [device] * 3, [rng] * 3), strict=True)
    *gate_and_up, stored = (tensor._matrices for tensor in tensors)
    x = size * torch.from_numpy(rng.standard_normal((tokens, 64), np.float32))
    found = kernels_for(device).dense_ffn(x.to(device), gate_and_up, stored, Glu(activation, 1.5, 0.7, -0.3), exact)
    expected = FORMULAS[activation](1.5 * x.double() @ gate.T, 0.7 * x.double() @ up.T) @ down.T * -0.3
    assert relative_error(found, expected) < (2e-6 if exact else tolerance(device))
