"""Real models' rows that end inside a step of the kernels, or inside a stripe of the CPU's."""

import numpy as np
import pytest
import torch

from strata_triton import device as devices
from strata_triton.kernels import cpu, tiles
from strata_triton.kernels.parity.placement import Fetch
from strata_triton.kernels.parity.weights import Experts, Stacked
from strata_triton.kernels.parity.write_back import WriteBack
from strata_triton.kernels.tuning.candidates import tiles_for
from strata_triton.kernels.tuning.problems import DECODE_STEPS, MATVEC, PROMPTS, Choice, Problem, Product
from tests.support.blocks import random_tensor, relative_error
from tests.support.layer import PATHS
from tests.support.patching import forget_the_card

ROWS = 24
widths = pytest.mark.parametrize(
    ("name", "columns", "gated"),
    [
        pytest.param("NVFP4", 2304, True, id="Inkling's gate and up"),
        pytest.param("NVFP4", 1152, False, id="Inkling's down"),
        pytest.param("MXFP4", 2880, True, id="gpt-oss's gate and up"),
        pytest.param("MXFP4", 2880, False, id="gpt-oss's down"),
        pytest.param("Q4_K", 2816, True, id="Gemma's gate and up"),
        pytest.param("Q5_0", 704, False, id="Gemma's down"),
        pytest.param("Q8_0", 2112, False, id="Gemma's dense down"),
    ],
)


def experts(name, columns, gated, family, bucket, path):
    product = Product((name,) * (1 + gated), ROWS, columns)
    tile = tiles_for(family, Problem(product, bucket), path)[0]
    return Experts(product, Choice(path, tile._replace(registers=0)), False, 2, 1)


def assert_passes(check, device):
    verdict = check.run(device)
    assert not verdict.fault and verdict.error < 1e-3, f"{check}: {verdict}"


@widths
def test_on_every_path_and_between_the_layouts(name, columns, gated, triton_device):
    family = devices.family(triton_device)
    assert_passes(experts(name, columns, gated, family, DECODE_STEPS, MATVEC), triton_device)
    for path in PATHS:
        assert_passes(experts(name, columns, gated, family, PROMPTS[0], path), triton_device)
    for check in (Fetch(name, columns), WriteBack(name, columns)):
        assert check.run(triton_device) == (0, "")


@widths
def test_on_the_matrix_unit_with_hoppers_tiles(name, columns, gated, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        monkeypatch.setattr(devices, "has_warp_products", lambda device: True)
    forget_the_card()
    try:
        if not tiles.uses_fragments(triton_device):
            pytest.skip("this card has no such unit")
        assert_passes(experts(name, columns, gated, "hopper", DECODE_STEPS, MATVEC), triton_device)
        assert_passes(Stacked(((name, ROWS),), columns, ROWS, exact=False), triton_device)
    finally:
        forget_the_card()


@widths
@pytest.mark.parametrize(("tokens", "limit"), [(3, 1e-2), (83, 5e-4)], ids=["row loop", "gemm"])
def test_on_the_cpu(name, columns, gated, tokens, limit):
    rng = np.random.default_rng(0)
    tensor, values = random_tensor(name, (ROWS, columns), "cpu", rng)
    x = torch.from_numpy(rng.standard_normal((tokens, columns), np.float32))
    assert relative_error(cpu.linear(x, [tensor._matrices], exact=False), x.double() @ values.T) < limit
