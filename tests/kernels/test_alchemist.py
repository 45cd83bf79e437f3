"""What differs between Intel's families, as far as it shows without Intel's compiler."""

import numpy as np
import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import gpu, paths, startup, tiles
from strata_triton.kernels.gpu import attention, dense_rows, library, matvec, repack
from strata_triton.kernels.gpu.launching import dry_run
from strata_triton.kernels.parity.attention import Attend
from strata_triton.kernels.parity.weights import Dense, Experts
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tuning import choosing
from strata_triton.kernels.tuning.problems import Choice, Product
from tests.support.blocks import random_tensor, relative_error
from tests.support.internals import plan_of, runner_of
from tests.support.layer import PATHS, Layer
from tests.support.xpu import A770, B580


@pytest.mark.parametrize(
    ("family", "path"), [("alchemist", "onemkl"), ("battlemage", "xmx"), ("turing", "onemkl"), ("rocm", "xmx")]
)
def test_each_familys_default_path_for_experts_and_dense_layers(family, path, triton_device, monkeypatch):
    gate, up, down = (tensor._matrices for tensor in Layer(triton_device, experts=1).tensors)
    monkeypatch.setattr(devices, "family", lambda device: family)
    assert [choosing.choose(parts, 80, False, PathRules()).path for parts in ((gate, up), (down,))] == [path] * 2
    assert [choosing.choose_dense(down, tokens, False).path for tokens in (8, 9)] == ["matvec", path]


@pytest.mark.parametrize(
    ("version", "warp_size", "large"),
    [("3.4.0", "threads_per_warp", "large"), ("3.6.0+git", "warp_size", "256"), ("3.10.0", "warp_size", "256")],
)
def test_options_are_spelled_for_the_installed_triton(version, warp_size, large, xpu, monkeypatch):
    xpu(B580)
    monkeypatch.setattr(triton, "__version__", version)
    device = torch.device("xpu:0")
    assert tiles.compiler_options(device) == {"enable_fp_fusion": True, "num_warps": 8, warp_size: 16}
    assert tiles.attention_tile(device, 128, exact=False).options["grf_mode"] == large


@pytest.mark.parametrize(("exact", "tolerance"), [(False, 1e-3), (True, 2e-6)])
def test_dense_layers_through_the_library_in_several_bands(exact, tolerance, triton_device, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = {"Q4_1": (43, 96), "F16": (5, 96)}
    tensors, values = zip(*(random_tensor(*item, triton_device, rng) for item in shapes.items()), strict=True)
    x = torch.from_numpy(rng.standard_normal((9, 96), np.float32)) * torch.logspace(-6, 6, 9)[:, None]
    monkeypatch.setattr(library, "STAGING_BYTES", 8000)
    monkeypatch.setattr(gpu.matmul, "gemm", None)
    choosing.set_aside(triton_device, "xmx")
    found = gpu.linear(x.to(triton_device), [tensor._matrices for tensor in tensors], exact)
    assert max(map(relative_error, found, x.double() @ torch.cat(values).T)) < tolerance


@pytest.mark.parametrize(
    ("name", "lane_rows"),
    [("Q4_K", 4), ("Q6_K", 4), ("IQ1_M", 4), ("IQ2_XS", 4), ("MXFP4", 4), ("BF16", 4), ("Q5_K", 2)],
)
def test_mat_vecs_with_several_rows_a_lane(name, lane_rows, triton_device, monkeypatch):
    """Between them the types have every kind of plane. The last strip is not full, and the last step is not whole."""
    if triton_device.type != "cpu":
        pytest.skip("on a GPU, the first load checks its own form")
    tile, shape = tiles.intel_matvec_tile(16, lane_rows), (13, 768)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "family", lambda device: "battlemage")
        patch.setattr(tiles, "launch_options", tiles.launch_options.__wrapped__)
        options = tiles.matvec_options.__wrapped__(tile, triton_device)
    monkeypatch.setattr(matvec, "matvec_options", lambda *_: options)
    monkeypatch.setattr(dense_rows, "dense_options", lambda *_: options | {"HELD": 0})
    assert options["LANE_ROWS"] == lane_rows
    choice = Choice("matvec", tile)
    checks = [
        Dense(Product((name,), *shape), choice, True, shape[0]),
        *(Experts(Product((name,) * count, *shape), choice, False, 2, 1) for count in (1, 2)),
    ]
    assert [check.run(triton_device).fault for check in checks] == [""] * 3


@pytest.mark.parametrize("window", [True, False])
def test_attention_in_pieces_of_a_head(window, triton_device, monkeypatch):
    for name in ("attention_tile", "decode_tile"):
        monkeypatch.setattr(attention, name, lambda *_: tiles.AttentionTile(16, 32, 4, 1, columns=32, results=40))
    assert Attend(2, 1, 80, torch.float32, False, window).run(triton_device).error < 2e-6


class Allocations(TorchDispatchMode):
    largest, dtypes = 0, frozenset()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.untyped_storage().nbytes())
            self.dtypes |= {result.dtype}
        return result


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("path", PATHS)
def test_no_allocation_passes_the_cards_limit(path, precision, tiny, triton_device, monkeypatch, caplog):
    """With the limit scaled down to the tiny model, whose chunks of 2,048 would pass it."""
    limit = 600_000
    for owner, slow in [(repack, "repack"), (startup, "prepare")]:  # only sizes matter here
        monkeypatch.setattr(owner, slow, lambda *_: None)
    monkeypatch.setattr(devices, "largest_allocation", lambda device: limit)
    options = {"device": str(triton_device), "prefill": 2048, "prompt_path": path, "precision": precision}
    with st.load(tiny.gguf, **options) as llm, Allocations() as seen:
        prefill = plan_of(llm).prefill
        dry_run(lambda: runner_of(llm).dry_run(prefill))
    assert limit / 2 < seen.largest <= limit and torch.float64 not in seen.dtypes
    assert f"prefill is lowered to {prefill}" in caplog.text


def test_what_cannot_be_cut_is_refused_before_it_is_allocated(tiny, triton_device, monkeypatch):
    layer = Layer(triton_device, ("Q4_0",) * 3)
    monkeypatch.setattr(devices, "largest_allocation", lambda device: 60_000)
    for attempt, remedy in [
        (lambda: st.load(tiny.gguf, device=str(triton_device), context=2048), "lower context to 468"),
        (lambda: st.load(tiny.gguf, device=str(triton_device), context=16), "F16 matrix of 320 x 96.*smaller type"),
        (layer.tensors[0].dequantize, "a tensor of each part"),
    ]:
        with pytest.raises(st.StrataError, match=remedy):
            attempt()


def test_the_public_layer_takes_many_tokens_in_pieces(triton_device, monkeypatch):
    layer, limit = Layer(triton_device, ("Q4_0",) * 3, experts=2), 25_000
    inputs = layer.inputs(40)
    monkeypatch.setattr(devices, "largest_allocation", lambda device: limit)
    with Allocations() as seen:
        dry_run(lambda: layer.run(*inputs, path="xmx"))
    assert seen.largest <= limit
    layer.check(*inputs)


def test_the_fixed_buffers_are_far_below_the_limit(xpu):
    xpu(A770)
    assert 2 * max(repack._SLAB_BYTES, paths.STAGING_BYTES) < devices.largest_allocation(torch.device("xpu:0"))
