"""The public expert layer: checks, then the device's kernels."""

from __future__ import annotations

from typing import Literal

import torch

from .. import device as devices
from ..options import PROMPT_PATH
from ..support.errors import ArgumentError
from .paths import PathRules, route_bytes
from .quant_tensor import QuantTensor


def expert_ffn(
    x: torch.Tensor,
    gate: QuantTensor,
    up: QuantTensor,
    down: QuantTensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    path: Literal["auto", "xmx", "xmx-staged", "onemkl"] = "auto",
) -> torch.Tensor:
    """For each token, the sum over its experts e of weight * down[e] @ (silu(gate[e] @ x) * (up[e] @ x)).

    `x` is [T, D], `gate` and `up` [E, F, D], `down` [E, D, F], `ids` and `weights` [T, k]. The result
    is [T, D] in the type of `x`. "auto" takes the mat-vec up to 8 tokens, and above that the path that
    STRATA_PF_XMX names, or else the tuned one. A named path is taken for any number of tokens.

    An id out of range is an error on the CPU. A GPU would have to wait for the host to find that
    out, so there the token's result is NaN.
    """
    PROMPT_PATH.check("path", path)
    _check(x, gate, up, down, ids, weights)
    if ids.numel() == 0:
        return torch.zeros_like(x)
    rules = PathRules.given() if path == "auto" else PathRules.given(path, decode_too=True)

    def run(x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor) -> torch.Tensor:
        x, ids, routing_weights = (
            x.detach().float().contiguous(),
            ids.contiguous(),
            routing_weights.detach().float().contiguous(),
        )
        return gate._backend.expert_ffn(
            x, gate._matrices, up._matrices, down._matrices, ids, routing_weights, False, rules
        )

    most = max(devices.largest_allocation(x.device) // (ids.shape[1] * route_bytes(x.shape[1], gate.shape[1])), 1)
    with devices.using(x.device):
        if len(x) <= most:
            return run(x, ids, weights).to(x.dtype)
        return torch.cat([piece.to(x.dtype) for piece in map(run, x.split(most), ids.split(most), weights.split(most))])


def _check(
    x: torch.Tensor, gate: QuantTensor, up: QuantTensor, down: QuantTensor, ids: torch.Tensor, weights: torch.Tensor
) -> None:
    given: dict[str, torch.Tensor | QuantTensor] = {
        "x": x, "gate": gate, "up": up, "down": down, "ids": ids, "weights": weights,
    }  # fmt: skip
    for name, value in given.items():
        expected = QuantTensor if name in ("gate", "up", "down") else torch.Tensor
        if not isinstance(value, expected):
            raise ArgumentError(f"{name} must be a {expected.__name__}, not {type(value).__name__}")
        if value.device != x.device:
            raise ArgumentError(f"{name} is on {value.device} but x is on {x.device}; put them on one device")
    fits = (len(gate.shape), x.ndim, ids.ndim) == (3, 2, 2) and (
        (up.shape, down.shape, x.shape, weights.shape)
        == (gate.shape, (gate.shape[0], gate.shape[2], gate.shape[1]), (len(ids), gate.shape[2]), ids.shape)
    )
    if not fits:
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in given.items())
        raise ArgumentError(
            f"expected x [T, D], gate and up [E, F, D], down [E, D, F], ids and weights [T, k]; got {shapes}"
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"ids must be int32 or int64, not {ids.dtype}")
    if not (x.is_floating_point() and weights.is_floating_point()):
        raise ArgumentError(f"x and weights must be floating point, not {x.dtype} and {weights.dtype}")
    if ids.is_cpu and len(wrong := ids[(ids < 0) | (ids >= gate.shape[0])]):
        raise ArgumentError(f"ids must be from 0 to {gate.shape[0] - 1}, but one is {int(wrong[0])}")
