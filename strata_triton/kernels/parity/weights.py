"""Checks of the kernels that read weights. The references get theirs from `gguf`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...support.ggml_types import BY_NAME, GgmlType
from ..epilogue import PLAIN_FORM, EpilogueForm
from ..formats.layouts import GROUP
from ..formats.samples import random_weights, values_of
from ..gpu import matmul
from ..gpu.cast import Activations, cast_rows_reference
from ..gpu.dense_rows import project_stacked, stacked_tile
from ..gpu.dequantize import dequantize_rows, expand
from ..gpu.ffn import RowForm
from ..gpu.routing import SharedRoutes, SortedRoutes
from ..matrices import DECODE_ROWS, Matrices, pad_to_groups
from ..quant_tensor import as_matrices
from ..scaled import LONGEST_STEP, CastRows, Results
from ..tiles import ceil_div
from ..tuning.problems import MATVEC, TOLERANCE, Choice, Product
from ..tuning.workload import as_input, on_device, random_epilogue, rows_written, with_epilogue
from .check import DECODE_TOKENS, FLOAT32_TOLERANCE, Case, Check, normal

_MOST_ROWS = 32768  # an output layer is checked on fewer rows than it has, with its own tile
_DISTINCT_ROWS = 256


class RepeatedRows:
    """Matrices whose rows are drawn from a few, so that the references decode only those."""

    def __init__(self, names: Sequence[str], shape: tuple[int, int, int], rng: np.random.Generator) -> None:
        count, rows, self._columns = shape
        self._distinct = [
            (name, random_weights(name, (count, min(rows, _DISTINCT_ROWS), shape[2]), rng)) for name in names
        ]
        self.picks = rng.permutation(rows) % _DISTINCT_ROWS

    def on(self, device: torch.device) -> list[Matrices]:
        return [on_device(name, raw.take(self.picks, 1), self._columns, device) for name, raw in self._distinct]

    def values(self) -> list[torch.Tensor]:
        """Return the distinct rows in float64. `picks` spreads a matmul with them over all the rows."""
        return [values_of(name, raw).double() for name, raw in self._distinct]

    def times(self, x: torch.Tensor) -> torch.Tensor:
        return matmul.linear_reference(x.double(), self.values()[0][0])[:, self.picks]


@dataclass(frozen=True)
class Dequantize(Check):
    """Dequantization, with the repacking that comes before it."""

    kind: str
    columns: int
    index_type: torch.dtype = torch.int32

    @classmethod
    def of(cls, weights: Matrices, wanted: torch.Tensor) -> Check:
        return cls(weights.kind.name, weights.columns, wanted.dtype)

    def __str__(self) -> str:
        return f"dequantize {self.kind}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        raw, wanted = random_weights(self.kind, (2, 11, self.columns), rng), torch.from_numpy(rng.permutation(22))
        weights = on_device(self.kind, raw, self.columns, device)
        return Case(
            lambda: [dequantize_rows(weights, wanted.to(self.index_type).to(device))],
            lambda: [values_of(self.kind, raw).flatten(0, 1)[wanted]],
        )


@dataclass(frozen=True)
class Expand(Check):
    kind: str
    columns: int

    @classmethod
    def of(cls, raw: torch.Tensor, kind: GgmlType, columns: int) -> Check:
        return cls(kind.name, columns)

    def __str__(self) -> str:
        return f"rows of {self.kind}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        kind, raw = BY_NAME[self.kind], random_weights(self.kind, (11, self.columns), rng)
        padded = torch.from_numpy(as_matrices(raw, kind, (11, self.columns))[0])
        return Case(lambda: [expand(padded.to(device), kind, self.columns)], lambda: [values_of(self.kind, raw)])


@dataclass(frozen=True)
class Stacked(Check):
    parts: tuple[tuple[str, int], ...]  # types and rows
    columns: int
    stride: int
    offset: int = 0
    exact: bool = True

    @classmethod
    def of(cls, x: object, parts: Sequence[Matrices], out: torch.Tensor, exact: bool) -> Check:
        shapes = tuple((part.kind.name, part.rows) for part in parts)
        in_float32 = not stacked_tile(parts, exact).takes_fragments
        return cls(shapes, parts[0].columns, out.stride(0), int(out.storage_offset()) % 4, in_float32)

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else TOLERANCE

    def __str__(self) -> str:
        return f"dense {' + '.join(f'{name} {rows}' for name, rows in self.parts)} x {self.columns}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        x = normal(rng, DECODE_TOKENS, self.columns)
        drawn = [RepeatedRows([name], (1, rows, self.columns), rng) for name, rows in self.parts]
        parts = [matrix.on(device)[0] for matrix in drawn]

        def kernels() -> Sequence[torch.Tensor]:
            out = torch.full((len(x), self.stride), torch.nan, dtype=torch.float32, device=device)[:, self.offset :]
            project_stacked(Activations(pad_to_groups(x).to(device)), parts, out, self.exact)
            return out[:, : sum(part.rows for part in parts)].split([part.rows for part in parts], 1)

        return Case(kernels, lambda: [matrix.times(x) for matrix in drawn])


@dataclass(frozen=True)
class _Multiplication(Check):
    product: Product
    choice: Choice
    exact: bool

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.exact else TOLERANCE

    @property
    def path(self) -> str | None:
        return None if self.choice.path == MATVEC else self.choice.path


@dataclass(frozen=True)
class Dense(_Multiplication):
    stride: int  # of the result, which may be shared with other matrices
    offset: int = 0  # past a multiple of 16 bytes
    cast: bool = False  # the activations, by the kernel that made them
    cast_run: int = GROUP  # as in `CastRows`

    @classmethod
    def of(cls, x: Activations | CastRows, weights: Matrices, out: torch.Tensor, choice: Choice, exact: bool) -> Check:
        cut = max(weights.rows - _MOST_ROWS, 0) // 256 * 256
        product = Product((weights.kind.name,), weights.rows - cut, weights.columns)
        cast = (True, x.run) if isinstance(x, CastRows) else (False, GROUP)
        return cls(product, choice, exact, out.stride(0) - cut, int(out.storage_offset()) % 4, *cast)

    def __str__(self) -> str:
        return f"dense {self.product.types[0]} {self.product.rows}x{self.product.columns} ({self.choice.path})"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        names, rows, columns = self.product
        drawn = RepeatedRows(names, (1, rows, columns), rng)
        x = normal(rng, max(self.choice.tile.tokens + 1, DECODE_TOKENS), columns)
        (weights,) = drawn.on(device)

        def kernels() -> list[torch.Tensor]:
            out = torch.full((len(x), self.stride), torch.nan, dtype=torch.float32, device=device)[:, self.offset :]
            given: Activations | CastRows = Activations(pad_to_groups(x).to(device))
            if self.cast:
                form = RowForm.read_by(self.choice, self.exact, device)
                padded = torch.nn.functional.pad(x, (0, -columns % LONGEST_STEP))
                values, scales = cast_rows_reference(padded, form.dtype, form.step, self.cast_run)
                given = CastRows((values / 4).to(device), (scales * 4).to(device), self.cast_run)
            matmul.project(given, weights, out, self.choice, self.exact)
            return [out[:, :rows]]

        return Case(kernels, lambda: [drawn.times(x)])


@dataclass(frozen=True)
class Experts(_Multiplication):
    """One matmul of the expert layer. The last expert has over a tile of routes, the first has one, the rest none."""

    experts: int
    fan_out: int  # routes for each row of activations
    form: EpilogueForm = PLAIN_FORM

    @classmethod
    def of(
        cls,
        x: torch.Tensor | CastRows | Results,
        weights: Matrices,
        up: Matrices | None,
        routes: SharedRoutes | SortedRoutes,
        out: Results,
        choice: Choice,
        exact: bool,
    ) -> Check:
        parts = [weights, up] if up else [weights]
        rows = x if isinstance(x, torch.Tensor) else x.values
        fan_out = len(out.values) // len(rows)
        return cls(Product.of(parts), choice, exact, len(weights.table), fan_out, EpilogueForm.of(parts))

    def __repr__(self) -> str:
        """A plain form goes unsaid. The repr is a check's seed, and its name in the record of checks."""
        named = [f"{name}={value!r}" for name, value in vars(self).items() if (name, value) != ("form", PLAIN_FORM)]
        return f"Experts({', '.join(named)})"

    def __str__(self) -> str:
        return f"{self.product}{self.form} ({self.choice.path})"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (names, rows, columns), tile = self.product, self.choice.tile
        x = normal(
            rng, max(ceil_div(tile.tokens + 2, self.fan_out), DECODE_ROWS), columns
        )  # fewer make the error noisy
        ids = torch.full((len(x), self.fan_out), self.experts - 1, dtype=torch.int32)
        ids[-1, 0] = 0
        pattern = (torch.arange(self.experts) == self.experts - 1).long()  # all the others share one matrix
        drawn = RepeatedRows(names, (2, rows, columns), rng)
        parts = [replace(pair, table=pair.table[pattern.to(device)]) for pair in drawn.on(device)]
        epilogue = random_epilogue(self.form, self.product.gated, 2, min(rows, _DISTINCT_ROWS), rng)
        parts = with_epilogue(parts, epilogue, pattern, drawn.picks)
        first, up = parts[0], parts[1] if self.product.gated else None

        def kernels() -> list[torch.Tensor]:
            gated, routes = (
                self.product.gated,
                matmul.routes_for(ids.to(device), self.experts, self.choice, self.choice),
            )
            out = matmul.empty_results(ids.numel(), first, gated, self.choice, self.exact)
            out.values.fill_(torch.nan)
            given = as_input(pad_to_groups(x).to(device), gated, self.choice)
            matmul.multiply(given, first, up, routes, out, self.choice, self.exact)
            return [rows_written(out, gated, self.choice, rows).take(torch.arange(ids.numel(), device=device))]

        def reference() -> list[torch.Tensor]:
            values = drawn.values()
            found = matmul.multiply_reference(x.double(), values[0], values[1] if up else None, pattern[ids], epilogue)
            return [found[:, drawn.picks]]

        return Case(kernels, reference)
