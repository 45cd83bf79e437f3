"""The mixture of experts: the router and any shared expert. The batch's executor computes the routed experts."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ...device import phases
from ...kernels.activation import SILU, Activation, Glu
from ...kernels.epilogue import Epilogue
from ...kernels.formats.layouts import STRIP
from ...kernels.matrices import Matrices
from ...kernels.router import SOFTMAX, Router, Routing
from ...kernels.scaled import CastRows
from ...modelfile.metadata import ANOTHER_CONVERSION, Metadata
from ..batch import ForwardBatch, Pending, Routes, wait_for_branch
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Backend, Layer, Scratch
from .ffn import check_floats, read_floats, scale_of

__all__ = ["SOFTMAX", "MoE", "Routing", "find_experts", "read_routing"]

# The values of `expert_gating_func`. The last is a softmax over the chosen logits, which equals a renormalised one.
_UNSET, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = range(4)


def read_routing(
    keys: Metadata, config: Config, sigmoid_by_default: bool = False, always_normed: bool = False
) -> Routing:
    """Read and check the keys of an architecture whose files say how they route. As in llama.cpp, 0 means unset."""
    prefix = keys.text("general.architecture") + ".expert_"
    gating = keys.integer(prefix + "gating_func", _UNSET, least=0)
    if gating > _SOFTMAX_OF_CHOSEN:
        raise keys.error(
            f"{prefix}gating_func {gating} is not supported; use a model that routes by softmax or sigmoid"
        )
    groups = keys.integer(prefix + "group_count", 1, least=0, most=config.experts) or 1
    used = keys.integer(prefix + "group_used_count", most=groups) if groups > 1 else 1
    if used == groups:
        groups = used = 1
    elif config.experts % groups or config.experts < 2 * groups or config.experts // groups * used < config.top_k:
        raise keys.error(
            f"{config.top_k} of {config.experts} experts cannot be chosen from {used} of {groups} equal groups of two "
            f"or more ({prefix}group_count); {ANOTHER_CONVERSION}"
        )
    scale = keys.values.get(prefix + "weights_scale")
    return Routing(
        sigmoid=sigmoid_by_default if gating == _UNSET else gating == _SIGMOID,
        normed=always_normed or gating == _SOFTMAX_OF_CHOSEN or keys.flag(prefix + "weights_norm", False),
        scale=1.0 if type(scale) in (int, float) and not scale else keys.positive(prefix + "weights_scale", 1.0),
        groups=groups,
        groups_used=used,
        takes_bias=True,
    )


def find_experts(
    finder: TensorFinder, block: str, experts: int, width: int, inner: int, biased: bool = False
) -> list[FileTensor]:
    """Find a layer's routed experts as gate, up and down."""
    gate_and_up = {f"{block}ffn_gate_exps": inner, f"{block}ffn_up_exps": inner}
    return [
        *finder.stacked(f"{block}ffn_gate_up_exps", gate_and_up, width, experts, biased=biased),
        finder.matrix(f"{block}ffn_down_exps", experts, width, inner, biased=biased),
    ]


class MoE(Layer):
    """Top-k routing. A shared expert's gate, up and any weight are computed in one matmul with the router."""

    def __init__(
        self,
        finder: TensorFinder,
        config: Config,
        layer: int,
        shared_width: int = 0,
        *,
        routing: Routing = SOFTMAX,
        activation: Activation = SILU,
        biased: bool = False,
        gated_shared: bool = True,
    ) -> None:
        """If `biased`, the router and the routed experts have biases. A `gated_shared` expert has a weight."""
        block, width = f"blk.{layer}.", config.width
        self.number = layer - config.dense_layers  # its row in the runtime's tables of experts
        self.top_k, self._expert_count = config.top_k, config.experts
        self.activation, self._routing = activation, routing
        self.router = finder.matrix(f"{block}ffn_gate_inp", config.experts, width, biased=biased)
        self._choice_bias = None
        if routing.takes_bias:
            self._choice_bias = finder.optional(f"{block}exp_probs_b", config.experts, suffix=".bias")
        self.experts = find_experts(finder, block, config.experts, width, config.expert_width, biased)
        self._shared = []
        if shared_width:
            inward = shared_width, width
            shapes = {"gate": inward, "up": inward, "down": (width, shared_width)}
            shapes |= {"gate_inp": (1, width)} if gated_shared else {}
            self._shared = [finder.matrix(f"{block}ffn_{part}_shexp", *shape) for part, shape in shapes.items()]
        matrices = [self.router, *self._shared]
        constants = [tensor for part in (*matrices, *self.experts) for tensor in (part.scale, part.bias) if tensor]
        check_floats(finder, *constants, self._choice_bias)
        # The executors load the experts' scales and biases, but the planner counts them as dense weights.
        self.tensors = [*matrices, *constants, *filter(None, [self._choice_bias])]
        self.scratch = Scratch(router=4 * (config.experts + 3 * shared_width), shared_expert=12 * shared_width)

    @property
    def epilogue_bytes(self) -> int:
        """The size of the experts' scales and biases, on each device that computes any of them."""
        constants = [tensor for part in self.experts for tensor in (part.scale, part.bias) if tensor]
        return sum(4 * tensor.data.shape[1] * tensor.columns for tensor in constants)

    def load_epilogue(self, device: torch.device) -> Epilogue:
        """Copy the experts' scales and biases to a device."""
        scales = [read_floats(part.scale, device)[0] if part.scale else None for part in self.experts]
        biases = [read_floats(part.bias, device) if part.bias else None for part in self.experts]
        return Epilogue(self.activation, scales, biases)

    def load(self, context: int) -> None:
        before_router, device = [], self.backend.device
        if self._shared:
            gate, up, down, *weights = self._shared
            before_router = [gate, up]
            for weight in weights:  # a whole strip keeps the router's columns aligned
                before_router.append(replace(weight, data=np.pad(weight.data, ((0, 0), (0, STRIP - 1), (0, 0)))))
            (self._shared_down,) = self.backend.load_matrices(down)
            self._shared_glu = Glu(self.activation, *map(scale_of, self._shared))
        self._input = self.backend.load_matrices(*before_router, self.router)
        biases = [read_floats(bias, device)[0] if bias else None for bias in (self.router.bias, self._choice_bias)]
        self._router = Router(self._routing, scale_of(self.router), *biases)

    def submit(self, x: torch.Tensor, batch: ForwardBatch, router_input: torch.Tensor | None = None) -> Pending:
        """Route the tokens, and start their experts. Without a shared expert, the router may have its own input."""
        assert router_input is None or not self._shared
        phases.begin("router")
        kernels, exact, hidden = self.backend.kernels, self.backend.exact, None
        projected = kernels.linear(x if router_input is None else router_input, self._input, exact, batch.chunk)
        if self._shared:
            sizes = self._expert_count, self.top_k, self._shared_down.columns
            ids, weights, hidden = kernels.route_with_shared(
                projected, *sizes, exact, batch.chunk, self._router, self._shared_glu
            )
        else:
            ids, weights = kernels.choose_experts(projected, self.top_k, self._router)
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
