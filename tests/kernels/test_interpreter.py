"""The shortcuts through Triton's interpreter, on which the other tests rest."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from tests.conftest import BEST
from tests.support import replaying
from tests.support.layer import Layer

pytestmark = pytest.mark.skipif(BEST.type != "cpu", reason="the interpreter is not in use")


def test_replayed_operations_give_the_bits_of_tritons_own(triton_device, monkeypatch):
    layer = Layer(triton_device, ("Q4_0",) * 3, experts=2, width=32, inner=32)
    inputs = layer.inputs(9)
    replayed = [layer.run(*inputs) for _ in range(2)][-1]
    monkeypatch.setattr(replaying, "tapes", mock.MagicMock(get=lambda key: None))
    assert torch.equal(layer.run(*inputs), replayed)


@triton.jit
def _alike_kernel(x, out):
    first, second = tl.load(x), tl.load(x + 1)
    tl.store(out, first - first)
    tl.store(out + 1, first - second)
    tl.store(out + 2, 1 / (second * 0.0))
    tl.store(out + 3, 1 / (second * -0.0))
    tl.store(out + 4, tl.load(x, first > 0, other=first))
    tl.store(out + 5, tl.load(x, first > 0, other=second))


def test_operations_that_look_alike_are_told_apart():
    replaying.tapes.clear()
    _alike_kernel[(1,)](torch.tensor([0.0, 2.0]), out := torch.ones(6))
    assert out.tolist() == [0, -2, torch.inf, -torch.inf, 0, 2]


@triton.jit
def _square_kernel(a, b, out):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)))


def test_a_rows_matmul_is_the_same_anywhere_in_the_tile():
    b = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    _square_kernel[(1,)](b[0].repeat(64, 1), b, out := torch.empty(64, 64))
    assert torch.equal(out, (b[0].double() @ b.double()).float().expand(64, 64))
