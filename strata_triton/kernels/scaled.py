"""Rows that go into a matmul or come out of one. In float16 they carry scales."""

from __future__ import annotations

from typing import NamedTuple

import torch

LONGEST_STEP = 128  # columns, in any tile of the fused GEMM
FRAGMENT_STEP, FRAGMENT_RUN = 4, 8  # the order of columns that a decode step's matrix unit takes
LEAST_SPAN = 16  # rows, in any tile of a prefill matmul


class CastRows(NamedTuple):
    """Rows over their scales, padded with zeros to whole steps."""

    values: torch.Tensor
    scales: torch.Tensor
    run: int = 32  # as in `cast_rows`; at 32 the columns keep their order, which suits any matmul

    @property
    def is_fragments(self) -> bool:
        return self.run == FRAGMENT_RUN

    @classmethod
    def empty(cls, rows: int, width: int, exact: bool, device: torch.device, zeros: bool = False) -> CastRows:
        """Allocate rows for a kernel that casts its results. `zeros` is for one that does not write the padding."""
        make = torch.zeros if zeros and width % LONGEST_STEP else torch.empty
        values = make(
            rows, width + -width % LONGEST_STEP, dtype=torch.float32 if exact else torch.float16, device=device
        )
        return cls(values, torch.empty(rows, dtype=torch.float32, device=device))


class Results(NamedTuple):
    """A row per route: float32, or to halve the traffic float16, with a scale for every `span` columns."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    span: int = 0

    @classmethod
    def empty(cls, routes: int, width: int, span: int, device: torch.device) -> Results:
        values = torch.empty(routes, width, dtype=torch.float16 if span else torch.float32, device=device)
        if not span:
            return cls(values)
        return cls(values, torch.empty(routes, -(-width // span), dtype=torch.float32, device=device), span)

    def take(self, routes: torch.Tensor) -> torch.Tensor:
        """Return the rows of some routes in float32."""
        if self.scales is None:
            return self.values[routes]
        return self.values[routes] * self.scales[routes].repeat_interleave(self.span, 1)[:, : self.values.shape[1]]

    def part(self, first: int, end: int) -> Results:
        """Return a range of rows, with scales that are as aligned as the compiled kernels expect."""
        scales = None if self.scales is None else self.scales[first:end]
        if scales is not None and scales.data_ptr() % 16:
            scales = scales.clone()
        return Results(self.values[first:end], scales, self.span)

    def in_like_form(self, rows: torch.Tensor) -> Results:
        """Return other rows of float32, which are overwritten, with this type and span."""
        if self.scales is None:
            return Results(rows)
        values, peaks = halved(rows)
        return Results(values, peaks.repeat(1, self.scales.shape[1]), self.span)

    def clear_rows(self, routes: torch.Tensor) -> None:
        """Make these routes' rows zeros. One that no matmul has written may hold NaN, which no weight of 0 hides."""
        as_words(self.values).index_fill_(0, routes, 0)
        if self.scales is not None:
            self.scales.index_fill_(0, routes, 0)

    def _refined(self, span: int) -> Results:
        if self.scales is None or span >= self.span:
            return self
        scales = self.scales.repeat_interleave(self.span // span, 1)[:, : -(-self.values.shape[1] // span)]
        return Results(self.values, scales.contiguous(), span)

    def with_rows(self, routes: torch.Tensor, rows: Results) -> Results:
        """Write `rows` over these routes. They may come from a card with other tiles, and so with another span."""
        target, rows = self._refined(rows.span), rows._refined(self.span)
        as_words(target.values).index_copy_(0, routes, as_words(rows.values))
        if target.scales is not None and rows.scales is not None:
            target.scales.index_copy_(0, routes, rows.scales)
        return target


class WeightedRows(NamedTuple):
    """The routed experts' result before its weighted sum, which the kernel that reads it can make on the way."""

    results: Results
    ids: torch.Tensor
    routing_weights: torch.Tensor
    experts: int


Branch = torch.Tensor | WeightedRows


def halved(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return rows of float32, which are overwritten, as float16 and a column of their scales."""
    peaks = torch.linalg.vector_norm(rows, torch.inf, 1, keepdim=True).clamp_min_(torch.finfo(rows.dtype).tiny)
    return rows.div_(peaks).half(), peaks


def as_words(rows: torch.Tensor) -> torch.Tensor:
    """The same bytes in elements of eight if they allow it, since torch moves indexed rows an element at a time."""
    return rows if rows.shape[1] * rows.element_size() % 8 else rows.view(torch.int64)
