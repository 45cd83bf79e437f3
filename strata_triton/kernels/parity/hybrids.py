"""Checks of the hybrids' hyper-connections and shared expert."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..formats.samples import random_weights, values_of
from ..gpu import hyper, hyper_decode, shared_expert, staged_dense, swiglu
from ..gpu.fragments import in_fragment_order
from ..gpu.routing import branch_reference
from ..hybrids import Connection, HyperState
from ..matrices import Matrices, pad_to_groups
from ..reference import hyper as hyper_reference
from ..scaled import Branch, CastRows
from ..tiles import Tile, uses_fragments
from ..tuning.workload import on_device
from .activations import random_branch, routing_of
from .check import DECODE_TOKENS, FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, moved, normal, paired

_TOKENS = 3


def _matrix(
    rng: np.random.Generator, name: str, rows: int, columns: int, device: torch.device
) -> tuple[Matrices, torch.Tensor]:
    raw = random_weights(name, (1, rows, columns), rng)
    return on_device(name, raw, columns, device), values_of(name, raw)[0]


def _streams(rng: np.random.Generator, count: int, width: int) -> tuple[HyperState, torch.Tensor]:
    """Draw random residual streams, and a branch to write into them."""
    injections = normal(rng, _TOKENS, count + 4)[:, 4:]
    return HyperState(normal(rng, _TOKENS, count, width), injections), normal(rng, _TOKENS, width)


def _widened(rows: CastRows, width: int) -> torch.Tensor:
    return rows.values[:, :width].float() * rows.scales[:, None]


@dataclass(frozen=True)
class _Casting(Check):
    exact: bool

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else FLOAT16_TOLERANCE


@dataclass(frozen=True)
class Activate(_Casting):
    inner: int
    stride: int

    @classmethod
    def of(cls, projected: torch.Tensor, inner: int, factor: float, exact: bool) -> Check:
        return cls(exact, inner, projected.stride(0))

    def __str__(self) -> str:
        return "SiLU"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        x, inner = normal(rng, _TOKENS, self.stride), self.inner
        return Case(
            lambda: [_widened(swiglu.activate(x.to(device), inner, 0.7, self.exact), inner)],
            lambda: [torch.nn.functional.silu(0.7 * x[:, :inner])],
        )


@dataclass(frozen=True)
class SharedExpert(_Casting):
    kind: str
    width: int
    inner: int
    routing: tuple[int, int] = 0, 0

    @classmethod
    def of(cls, routed: Branch, hidden: CastRows, down: Matrices) -> Check:
        return cls(hidden.values.dtype == torch.float32, down.kind.name, down.rows, down.columns, routing_of(routed))

    def __str__(self) -> str:
        return f"shared expert {self.kind}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        routed, x = random_branch(rng, DECODE_TOKENS, self.width, *self.routing), normal(rng, DECODE_TOKENS, self.inner)
        down, values = _matrix(rng, self.kind, self.width, self.inner, device)

        def kernels() -> list[torch.Tensor]:
            hidden = swiglu.room_for_hidden(DECODE_TOKENS, self.inner, True, self.exact, device)
            hidden.values.copy_(in_fragment_order(x) if hidden.is_fragments else pad_to_groups(x))
            hidden.scales.fill_(4)
            return [shared_expert.add_in_decode(moved(routed, device), hidden, down)]

        return Case(kernels, lambda: [branch_reference(routed) + 4 * x @ values.T])


@dataclass(frozen=True)
class WriteStreams(_Casting):
    count: int
    width: int
    is_decode: bool = False

    @classmethod
    def of(
        cls, streams: HyperState, branch: object, norm: torch.Tensor, epsilon: float, exact: bool, is_decode: bool
    ) -> Check:
        return cls(exact or is_decode, norm.shape[0], norm.shape[1], is_decode)

    def __str__(self) -> str:
        return f"write of a hyper-connection in {'a step' if self.is_decode else 'a prompt'}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (streams, branch), norm = _streams(rng, self.count, self.width), normal(rng, self.count, self.width)
        written = hyper_reference.written(streams, branch)

        def kernels() -> list[torch.Tensor]:
            given = moved(streams, device)
            normed = hyper.write_streams(given, branch.to(device), norm.to(device), 0.01, self.exact, self.is_decode)
            return [given.values, _widened(normed, norm.numel()) if isinstance(normed, CastRows) else normed]

        return Case(kernels, lambda: [written, hyper_reference.normalize(written, norm, 0.01).flatten(1)])


@dataclass(frozen=True)
class MixStreams(Check):
    count: int
    width: int
    stride: int
    dtype: torch.dtype

    @classmethod
    def of(cls, gates: torch.Tensor, normed: torch.Tensor, count: int) -> Check:
        return cls(count, gates.shape[1] // count, normed.stride(0), normed.dtype)

    def __str__(self) -> str:
        return "read of a hyper-connection in a prompt"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        gates, normed = normal(rng, _TOKENS, self.count * self.width), normal(rng, _TOKENS, self.stride).to(self.dtype)
        return Case(
            lambda: [hyper.mix_streams(gates.to(device), normed.to(device), self.count)],
            lambda: [hyper_reference.mix(gates, normed[:, : gates.shape[1]].unflatten(1, (self.count, -1)))],
        )


@dataclass(frozen=True)
class MixByGates(Check):
    count: int
    width: int
    rank: int
    up: str
    tile: Tile

    @classmethod
    def of(cls, low: CastRows, up: Matrices, normed: torch.Tensor, count: int, tile: Tile) -> Check:
        return cls(count, up.rows // count, up.columns, up.kind.name, tile)

    @property
    def tolerance(self) -> float:
        return FLOAT16_TOLERANCE

    def __str__(self) -> str:
        return "gates and read of a hyper-connection in a prompt"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        tokens, columns = self.tile.tokens + 1, self.count * self.width
        x, normed = normal(rng, tokens, self.rank), normal(rng, tokens, columns)
        up, values = _matrix(rng, self.up, columns, self.rank, device)

        def kernels() -> list[torch.Tensor]:
            low, given = (CastRows.empty(tokens, size, False, device, zeros=True) for size in (self.rank, columns))
            low.values[:, : self.rank], low.scales[:], given.values[:, :columns] = (
                (x / 4).to(device),
                4,
                normed.to(device),
            )
            return [staged_dense.mix_by_gates(low, up, given.values, self.count, self.tile)]

        return Case(kernels, lambda: [hyper_reference.mix(x @ values.T, normed.unflatten(1, (self.count, -1)))])


@dataclass(frozen=True)
class ReadStreams(_Casting):
    count: int
    width: int
    rank: int
    down: tuple[tuple[str, int], ...]  # each part's type and rows
    up: str

    @classmethod
    def of(cls, normed: torch.Tensor, connection: Connection, exact: bool) -> Check:
        (count, width), up = connection.norm.shape, connection.up
        down = tuple((part.kind.name, part.rows) for part in connection.down)
        return cls(exact or not uses_fragments(normed.device), count, width, up.columns, down, up.kind.name)

    def __str__(self) -> str:
        return "read of a hyper-connection in a step"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        normed, norm = normal(rng, DECODE_TOKENS, self.count, self.width), torch.empty(self.count, self.width)
        down, down_values = zip(*(_matrix(rng, *part, norm.numel(), device) for part in self.down), strict=True)
        up, up_values = _matrix(rng, self.up, norm.numel(), self.rank, device)

        def outcome(injections: torch.Tensor, x: torch.Tensor) -> list[torch.Tensor]:
            return [x, torch.cat([x[:, :1], injections], 1)]  # there may be no injections

        def kernels() -> list[torch.Tensor]:
            connection = Connection(norm.to(device), 0.01, list(down), up)
            return outcome(*hyper_decode.read_in_decode(normed.flatten(1).to(device), connection, self.exact))

        matmuls = (lambda x: x @ torch.cat(down_values).T), (lambda x: x @ up_values.T)
        return Case(kernels, lambda: outcome(*hyper_reference.read(normed, *matmuls, self.rank)))


@dataclass(frozen=True)
class GateNgrams(Check):
    count: int
    width: int

    @classmethod
    def of(cls, streams: HyperState, *rest: object) -> Check:
        return cls(*streams.values.shape[1:])

    def __str__(self) -> str:
        return "gate of the n-grams"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        projected, norms = normal(rng, _TOKENS, (self.count + 1) * self.width), normal(rng, 3, self.count, self.width)
        arguments = *_streams(rng, self.count, self.width), projected, norms, 0.01
        return paired(
            hyper.gate_ngrams, hyper_reference.gate_ngrams, device, arguments, lambda out, given: [out, given[0].values]
        )
