"""Checks of the norm, and of the routing's kernels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from ..activation import GATED_SHARED_EXPERT, SILU, Activation, Glu
from ..formats.layouts import GROUP
from ..gpu import ffn, norm, routing
from ..gpu.cast import cast_rows_reference
from ..gpu.fragments import in_column_order
from ..gpu.launching import in_dry_run
from ..gpu.swiglu import room_for_hidden
from ..router import SOFTMAX, Router, Routing, choose_experts_reference
from ..scaled import LONGEST_STEP, Branch, CastRows, Results, WeightedRows
from ..tiles import ceil_div
from .check import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired

_TOKENS = 5


def routing_of(branch: Branch) -> tuple[int, int]:
    """Return the experts and the top-k of a branch, which are 0 if it has been summed."""
    return (branch.experts, branch.ids.shape[1]) if isinstance(branch, WeightedRows) else (0, 0)


def random_branch(rng: np.random.Generator, tokens: int, width: int, experts: int, top_k: int) -> Branch:
    if not top_k:
        return normal(rng, tokens, width)
    ids = torch.from_numpy(rng.integers(experts, size=(tokens, top_k), dtype=np.int32))
    return WeightedRows(Results(normal(rng, tokens * top_k, width)), ids, normal(rng, tokens, top_k) / top_k, experts)


@dataclass(frozen=True)
class Norm(Check):
    width: int
    routing: tuple[int, int] = 0, 0

    @classmethod
    def of(cls, residual: torch.Tensor, branch: Branch, *rest: object) -> Check:
        return cls(residual.shape[1], routing_of(branch))

    def __str__(self) -> str:
        return "norm of the experts' sum" if self.routing[1] else "norm"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        branch = random_branch(rng, _TOKENS, self.width, *self.routing)
        arguments = normal(rng, _TOKENS, self.width), branch, 0.3, normal(rng, self.width), 0.01
        return paired(norm.add_norm, norm.add_norm_reference, device, arguments, lambda out, given: [out, given[0]])


@dataclass(frozen=True)
class Choose(Check):
    experts: int
    used: int
    columns_before: int = 0
    spare_columns: int = 0
    inner: int = 0  # of the shared expert
    is_decode: bool = False
    exact: bool = True
    routing: Routing = SOFTMAX
    biased: tuple[bool, bool] = False, False  # the logits, and the choice
    activation: Activation = SILU  # of the shared expert
    gated: bool = True  # it has a weight

    @classmethod
    def of(
        cls,
        projected: torch.Tensor,
        experts: int,
        top_k: int,
        inner: int,
        hidden: CastRows | None,
        router: Router,
        glu: Glu,
    ) -> Check:
        sizes = experts, top_k, projected.shape[1] - experts, projected.stride(0) - projected.shape[1], inner
        biased = router.logit_bias is not None, router.choice_bias is not None
        if hidden is None:
            return cls(*sizes, routing=router.routing, biased=biased)
        is_decode = hidden.is_fragments or hidden.values.shape[1] % LONGEST_STEP != 0
        exact = hidden.values.dtype == torch.float32
        return cls(*sizes, is_decode, exact, router.routing, biased, glu.activation, glu.weight_scale is not None)

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else FLOAT16_TOLERANCE

    def __str__(self) -> str:
        return "choice of experts" + (f", with the shared one's {self.activation}" if self.inner else "")

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        columns, inner = self.columns_before + self.experts, self.inner
        projected = normal(rng, _TOKENS, columns + self.spare_columns).round(decimals=1)[:, :columns]  # with ties
        biases = [normal(rng, self.experts) / 4 if is_biased else None for is_biased in self.biased]
        router = Router(self.routing, 0.5, *biases)
        glu = Glu(self.activation, 1.5, 0.7, 0.3, 1.2 if self.gated else None) if inner else GATED_SHARED_EXPERT

        def kernels() -> list[torch.Tensor]:
            hidden = room_for_hidden(_TOKENS, inner, self.is_decode, self.exact, device) if inner else None
            sizes = self.experts, self.used, inner
            chosen = routing.route(moved(projected, device), *sizes, hidden, moved(router, device), glu)
            if hidden is None:
                return [*chosen]
            values = in_column_order(hidden.values) if hidden.is_fragments else hidden.values
            return [*chosen, values * hidden.scales[:, None]]

        def reference() -> list[torch.Tensor]:
            chosen = choose_experts_reference(projected[:, -self.experts :], self.used, router)
            if not inner:
                return [*chosen]
            width = room_for_hidden(0, inner, self.is_decode, self.exact, device).values.shape[1]
            return [*chosen, torch.nn.functional.pad(glu.reference(projected, inner), (0, width - inner))]

        return Case(kernels, reference)


@dataclass(frozen=True)
class ActivateAndCast(Check):
    inner: int
    activation: Activation
    form: ffn.RowForm

    @classmethod
    def of(cls, projected: torch.Tensor, glu: Glu, form: ffn.RowForm) -> Check:
        return cls(projected.shape[1] // 2, glu.activation, form)

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.form.dtype == torch.float32 else FLOAT16_TOLERANCE

    def __str__(self) -> str:
        return f"{self.activation} of a dense FFN"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        projected, glu, form = normal(rng, _TOKENS, 2 * self.inner), Glu(self.activation, 1.5, 0.7, 0.3), self.form

        def kernels() -> list[torch.Tensor]:
            hidden = ffn.activate_and_cast(projected.to(device), glu, form)
            return [hidden.values * hidden.scales[:, None] if isinstance(hidden, CastRows) else hidden]

        def reference() -> list[torch.Tensor]:
            padding = -self.inner % (LONGEST_STEP if form.scaled else GROUP)
            hidden = torch.nn.functional.pad(glu.reference(projected.double(), self.inner), (0, padding))
            values, scales = cast_rows_reference(hidden, torch.float64, form.step, form.run)
            return [values * scales[:, None]]

        return Case(kernels, reference)


@dataclass(frozen=True)
class Share(Check):
    by_hits: bool = False

    @classmethod
    def of(cls, ids: torch.Tensor, most: int, missed: torch.Tensor | None, first: int) -> Check:
        return cls(missed is not None)

    def __str__(self) -> str:
        return "sharing of experts, with the misses apart" if self.by_hits else "sharing of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids, first = torch.from_numpy(rng.random((15, 6)) ** 3 * 40).int() - 1, 80
        missed = torch.tensor([0, 3, first, first + 7, first - 1, first + 1]) if self.by_hits else None  # 3 count

        def reference(most: int) -> torch.Tensor:
            members, is_missed = routing.list_members_reference(ids, most), torch.isin(ids, torch.tensor([0, 7]))
            if not self.by_hits:
                return members[None]
            return torch.stack([members.masked_fill(mask.view(-1, 1), -1) for mask in (is_missed, ~is_missed)])

        return Case(
            lambda: [routing.list_members(ids.to(device), most, moved(missed, device), first) for most in (4, 8)],
            lambda: [reference(most) for most in (4, 8)],
        )


@dataclass(frozen=True)
class Sort(Check):
    experts: int

    @classmethod
    def of(cls, ids: torch.Tensor, experts: int, heights: object) -> Check:
        return cls(experts)

    def __str__(self) -> str:
        return "sorting of routes"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids, heights = torch.from_numpy(rng.random((2500, 1)) ** 3 * self.experts).int(), (16, 48)

        def kernels() -> list[torch.Tensor]:
            """Each route's expert, by the bounds and by each set of tiles."""
            routes = routing.sort_routes(ids.to(device), self.experts, heights)
            if in_dry_run():
                return []
            order, owners = routes.order.cpu(), torch.full((1 + len(heights), len(ids)), -1)
            for expert, (begin, end) in enumerate(itertools.pairwise(routes.bounds.tolist())):
                owners[0, order[begin:end]] = expert
            for tile_owners, height in zip(owners[1:], heights, strict=True):
                for expert, begin, end in routes.spans[height].tolist():
                    tile_owners[order[begin : min(begin + height, end)]] = expert
            return list(owners)

        return Case(kernels, lambda: [ids.flatten()] * (1 + len(heights)))


@dataclass(frozen=True)
class Combine(Check):
    width: int
    span: int
    experts: int
    used: int

    @classmethod
    def of(cls, results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int) -> Check:
        return cls(results.values.shape[1], results.span, experts, ids.shape[1])

    def __str__(self) -> str:
        return "sum of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids = torch.from_numpy(rng.integers(self.experts, size=(_TOKENS, self.used), dtype=np.int32))
        routing_weights, results = normal(rng, *ids.shape), Results(normal(rng, ids.numel(), self.width))
        if self.span:
            scales = normal(rng, ids.numel(), ceil_div(self.width, self.span))
            results = Results(results.values.half(), scales, self.span)
        given: WeightedRows = moved(WeightedRows(results, ids, routing_weights, self.experts), device)
        onto = normal(rng, _TOKENS, self.width)

        def reference() -> list[torch.Tensor]:
            total = routing.combine_reference(
                results.take(torch.arange(ids.numel())), ids, routing_weights, self.experts
            )
            return [total, total + onto]

        return Case(lambda: [routing.combine(*given), routing.combine(*given, moved(onto, device))], reference)
