"""The mixture of experts: the router and any shared expert. The batch's executor computes the routed experts."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...device import phases
from ...kernels.formats.layouts import STRIP
from ...kernels.matrices import Matrices
from ...kernels.scaled import CastRows
from ..batch import ForwardBatch, Pending, Routes, wait_for_branch
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Backend, Layer, Scratch


def find_experts(finder: TensorFinder, block: str, experts: int, width: int, inner: int) -> list[FileTensor]:
    """Find a layer's routed experts as gate, up and down."""
    gate_and_up = {f"{block}ffn_gate_exps": inner, f"{block}ffn_up_exps": inner}
    return [
        *finder.stacked(f"{block}ffn_gate_up_exps", gate_and_up, width, experts),
        finder.one(f"{block}ffn_down_exps", experts, width, inner),
    ]


class MoE(Layer):
    """Softmax top-k routing. A shared expert's gate, up and weight are computed in one matmul with the router."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, shared_width: int = 0) -> None:
        block, width = f"blk.{layer}.", config.width
        self.number = layer  # its row in the runtime's tables of experts
        self.top_k, self._expert_count = config.top_k, config.experts
        self.router = finder.one(f"{block}ffn_gate_inp", config.experts, width)
        self.experts = find_experts(finder, block, config.experts, width, config.expert_width)
        self._shared = []
        if shared_width:
            inward = shared_width, width
            shapes = {"gate": inward, "up": inward, "gate_inp": (width,), "down": (width, shared_width)}
            self._shared = [finder.one(f"{block}ffn_{part}_shexp", *shape) for part, shape in shapes.items()]
        self.tensors = [self.router, *self._shared]
        self.scratch = Scratch(router=4 * (config.experts + 3 * shared_width), shared_expert=12 * shared_width)

    def load(self, context: int) -> None:
        before_router = []
        if self._shared:
            gate, up, weight, down = self._shared
            strip = np.pad(weight.data, ((0, 0), (0, STRIP - 1), (0, 0)))  # keeps the router's columns aligned
            before_router = [gate, up, replace(weight, data=strip)]
            (self._shared_down,) = self.backend.load_matrices(down)
        self._input = self.backend.load_matrices(*before_router, self.router)

    def submit(self, x: torch.Tensor, batch: ForwardBatch) -> Pending:
        """Route the tokens, and start their experts."""
        phases.begin("router")
        kernels = self.backend.kernels
        projected = kernels.linear(x, self._input, self.backend.exact, batch.chunk)
        hidden, exact = None, self.backend.exact
        if self._shared:
            sizes = self._expert_count, self.top_k, self._shared_down.columns
            ids, weights, hidden = kernels.route_with_shared(projected, *sizes, exact, batch.chunk)
        else:
            ids, weights = kernels.choose_experts(projected, self.top_k)
        routes = Routes(self.number, x, ids, weights, batch.chunk or len(x))
        if batch.on_routes:
            batch.on_routes(routes, batch)
        routed = batch.experts.submit(routes, batch)
        if hidden is None:
            return routed
        return _WithSharedExpert(self.backend, routed, hidden, self._shared_down, batch.chunk)


class _WithSharedExpert(NamedTuple):
    """The shared expert's down matmul also sums the routed experts, so it runs once their rows are there."""

    backend: Backend
    routed: Pending
    hidden: torch.Tensor | CastRows
    down: Matrices
    chunk: int

    def wait(self) -> torch.Tensor:
        routed, backend = wait_for_branch(self.routed), self.backend
        phases.begin("shared expert")
        return backend.kernels.add_shared_expert(routed, self.hidden, self.down, backend.exact, self.chunk)
