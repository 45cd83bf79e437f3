"""An expert layer of random blocks, checked against float64."""

import numpy as np
import torch

from strata_triton.kernels import expert_ffn, gpu
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.gpu.matmul import expert_ffn_reference
from tests.support.blocks import random_tensor, relative_error

PATHS = ["xmx", "xmx-staged", "onemkl"]


def tolerance(device):
    return 3e-3 if kernels_for(device) is gpu else 2e-2


class Layer:
    def __init__(self, device, types=("IQ4_NL",) * 3, experts=4, width=64, inner=96, gain=1.0):
        self.device, self.rng = device, np.random.default_rng(0)
        shapes = [(experts, inner, width), (experts, inner, width), (experts, width, inner)]
        made = [random_tensor(name, shape, device, self.rng, gain) for name, shape in zip(types, shapes, strict=True)]
        self.tensors, self.values = zip(*made, strict=True)

    def inputs(self, tokens, used=2):
        experts, _, width = self.values[0].shape
        x = torch.from_numpy(self.rng.standard_normal((tokens, width), np.float32))
        ids = torch.from_numpy(self.rng.random((tokens, experts)).argsort(1)[:, :used])
        return x, ids, torch.from_numpy(self.rng.random((tokens, used), np.float32))

    def run(self, x, ids, routing_weights, **options):
        return expert_ffn(
            x.to(self.device), *self.tensors, ids.to(self.device), routing_weights.to(self.device), **options
        )

    def check(self, x, ids, routing_weights, **options):
        found = self.run(x, ids, routing_weights, **options)
        assert (found.shape, found.dtype) == (x.shape, x.dtype)
        expected = expert_ffn_reference(x.double(), *self.values, ids, routing_weights.double())
        error = relative_error(found, expected)
        assert error < tolerance(self.device), f"relative error {error:.1e} with {options}"
        return expected

    def uneven(self, loads):
        """Inputs for one route per token, with loads[e] of them on expert e, in random order."""
        x, _, routing_weights = self.inputs(sum(loads), used=1)
        return (
            x,
            torch.from_numpy(self.rng.permutation(np.repeat(np.arange(len(loads)), loads)))[:, None],
            routing_weights,
        )
