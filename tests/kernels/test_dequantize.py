import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels import QuantTensor
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.formats.layouts import SUPPORTED, UNUSED, layout_of
from strata_triton.kernels.formats.samples import random_blocks, values_of
from strata_triton.kernels.gpu import repack
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES, random_tensor


def any_finite_half(rng):
    """Return a source of random float16 scales, of which a third are subnormal."""

    def scales(count):
        bits = np.where(rng.random(count) < 1 / 3, rng.integers(0, 0x400, count), rng.integers(0, 0x7C00, count))
        return (bits | rng.integers(0, 2, count) << 15).astype(np.uint16).view(np.float16).astype(np.float32)

    return scales


def assert_matches_ggml(name, raw, shape, device):
    found = QuantTensor.from_bytes(raw, BY_NAME[name].number, shape, device).dequantize()
    assert (found.shape, found.dtype, found.device) == (shape, torch.float32, device)
    expected = values_of(name, raw).reshape(-1, BY_NAME[name].block_weights).double()
    error = (found.cpu().reshape(expected.shape) - expected).abs()
    assert (error <= 1e-5 * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", TYPES)
def test_random_bytes_match_ggml(name, device):
    # 47,000 indices leave one of IQ1's 2,048 entries out with a chance of 2e-7.
    rng, shape = np.random.default_rng(0), (2, 245, 768)
    assert_matches_ggml(name, random_blocks(name, shape, any_finite_half(rng), rng), shape, device)


def test_mxfp4_exponents_from_the_subnormal_ones_up(device):
    raw = np.random.default_rng(0).integers(0, 256, (252, 17), dtype=np.uint8)
    raw[:, 0] = np.arange(252)
    assert_matches_ggml("MXFP4", raw, (252, 32), device)


def test_nvfp4_has_ggmls_value_for_every_pair_of_scale_bytes(device):
    """Subnormal ones count, 0x7F is 0, and the top bit is no sign. A group's two scales are decoded together."""
    raw = np.random.default_rng(0).integers(0, 256, (1 << 15, 36), dtype=np.uint8)
    raw[:, :4] = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 4)
    found = QuantTensor.from_bytes(raw, 40, (256, 8192), device).dequantize()
    assert torch.equal(found.cpu().view(-1, 64), values_of("NVFP4", raw))


def test_f8_e4m3_has_torchs_value_for_every_byte_in_every_place(device):
    raw = np.stack([np.roll(np.arange(256, dtype=np.uint8), by) for by in range(32)])
    found = QuantTensor.from_bytes(raw, 43, raw.shape, device).dequantize()
    expected = torch.from_numpy(raw).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_q1_0_has_a_bit_for_each_sign_from_the_lowest_up(device):
    raw = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b00000101] + [0] * 14 + [0b10000000]), np.uint8)
    assert QuantTensor.from_bytes(raw, 41, (128,), device).dequantize().tolist() == [0.5, -0.5, 0.5, *[-0.5] * 124, 0.5]


def test_rows_of_an_fp8_table_expand_from_the_files_layout(device):
    values = torch.randn(16, 160, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    found = kernels_for(device).expand(values.view(torch.uint8).to(device), BY_NAME["F8_E4M3"], 160)
    assert torch.equal(found.cpu(), values.float())


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *[("Q8_0", (96,)), ("IQ4_NL", (3, 160)), ("Q2_0", (2, 3, 5, 64)), ("Q1_0", (3, 384)), ("NVFP4", (3, 192))],
        *[("F32", (7, 5)), ("F16", (3, 50)), ("BF16", (1,)), ("F8_E4M3", (3, 37))],
    ],
)
def test_awkward_shapes(name, shape, device):
    tensor, expected = random_tensor(name, shape, device, np.random.default_rng(0))
    assert torch.equal(tensor.dequantize().cpu().double(), expected)


def test_q2_0_levels(device):
    raw = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b11100100] * 16), np.uint8)
    assert QuantTensor.from_bytes(raw, 42, (64,), device).dequantize().tolist() == [-0.5, 0, 0.5, 1] * 16


def test_the_cpu_reads_the_bytes_in_place():
    raw = np.zeros(128, np.uint8)
    tensor = QuantTensor.from_bytes(raw, 0, (32,), "cpu")
    raw.view(np.float32)[3] = 7
    assert tensor.dequantize()[3] == 7


def test_every_supported_type_is_tested():
    assert set(TYPES) == set(SUPPORTED)


@pytest.mark.parametrize("name", TYPES)
def test_layouts_are_lossless_and_at_most_5_percent_larger(name):
    layout = layout_of(name)
    bits = np.concatenate([layout.records.ravel(), layout.head])
    file_bits = 8 * BY_NAME[name].size_of([32 * layout.block_groups])
    assert sorted(bits[bits != UNUSED]) == list(range(file_bits))
    assert len(bits) <= 1.05 * file_bits


@pytest.mark.parametrize(("name", "block_bytes"), [("Q4_K", 144), ("Q5_K", 176)])
def test_q4_k_and_q5_k_take_no_more_than_in_the_file(name, block_bytes):
    assert repack.stored_bytes(BY_NAME[name], 16, 512) == 16 * 2 * block_bytes


@pytest.mark.parametrize("name", ["IQ1_M", "IQ2_XS", "Q5_K", "Q2_0", "MXFP4", "NVFP4", "Q1_0", "F8_E4M3", "F16"])
def test_repack_matches_its_reference(name, triton_device):
    kind = BY_NAME[name]
    source = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 11, kind.size_of([512])), dtype=np.uint8))
    target = torch.zeros(2 * repack.stored_bytes(kind, 11, 512), dtype=torch.uint8, device=triton_device)
    repack.repack(source.to(triton_device), target, kind)
    block_bytes = kind.size_of([32 * layout_of(name).block_groups])
    assert torch.equal(target.cpu(), repack.repack_reference(source, layout_of(name), block_bytes))


@pytest.mark.parametrize("upload_bytes", [400, 3000])
def test_large_tensors_are_stored_in_pieces(upload_bytes, triton_device, monkeypatch):
    monkeypatch.setattr(repack, "_SLAB_BYTES", 3000)
    monkeypatch.setattr(repack, "_UPLOAD_BYTES", upload_bytes)
    tensor, expected = random_tensor("Q4_0", (7, 21, 64), triton_device, np.random.default_rng(0))
    assert len(tensor._matrices.memory) == 3
    assert torch.equal(tensor.dequantize().cpu().double(), expected)


@pytest.mark.parametrize(
    ("raw", "number", "shape", "message"),
    [
        (np.zeros(34, np.uint8), 99, (32,), "type 99 has no kernel"),
        (np.zeros(54, np.uint8), 34, (256,), "TQ1_0"),
        (np.zeros(33, np.uint8), 8, (32,), "takes 34 bytes, not 33"),
        (np.zeros(34, np.uint8), 8, (2, 16), "multiple of 32"),
        (np.zeros(34, np.int8), 8, (32,), "uint8"),
        (bytes(34), 8, (32,), "not bytes"),
        (np.zeros(0, np.uint8), 8, (0, 32), "positive"),
        (np.zeros(34, np.uint8), 8, 32, "positive"),
    ],
)
def test_bad_arguments(raw, number, shape, message):
    with pytest.raises(st.StrataError, match=message):
        QuantTensor.from_bytes(raw, number, shape, "cpu")
