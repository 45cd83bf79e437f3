"""Random experts and routes for one matmul, and what a candidate must make of them."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from triton.testing import do_bench

from ... import device as devices
from ...support.errors import DeviceError
from ...support.ggml_types import BY_NAME
from ..epilogue import PLAIN_FORM, Epilogue, EpilogueForm
from ..formats.layouts import STRIP
from ..formats.samples import random_weights, values_of
from ..gpu.fragments import in_column_order, in_fragment_order
from ..gpu.matmul import empty_results, multiply, multiply_reference, routes_for
from ..gpu.repack import address_table, store, stored_bytes
from ..matrices import Matrices, pad_to_groups
from ..paths import STAGING_BYTES
from ..quant_tensor import as_matrices
from ..scaled import Results
from ..tiles import ceil_div, interpreted
from .problems import DECODE_STEPS, MATVEC, TOLERANCE, Bucket, Choice, Product

_log = logging.getLogger(__name__)

SKEW = 1.3  # spread of log popularity at which a sixth of the experts take about 60% of the routes
_PATTERNS = 3  # distinct experts. The others are copies, each in memory of its own.
_MOST_WEIGHT_BYTES = 1 << 30
_MOST_ROUTES = 48 << 10  # heavier loads are timed on fewer experts
_CHECKED_ROUTES = 128
_DECODE_LENGTHS = (1, 4) * 4


def draw_routes(tokens: int, experts: int, top_k: int, skew: float, rng: np.random.Generator) -> torch.Tensor:
    """int32 [tokens, top_k], with no expert twice in a row of it. A skew of 0 is uniform."""
    scores = skew * rng.standard_normal(experts) + rng.gumbel(size=(tokens, experts))
    return torch.from_numpy(scores).topk(top_k).indices.int()


def on_device(name: str, raw: np.ndarray, columns: int, device: torch.device) -> Matrices:
    """`raw` is [matrices, rows, row bytes], as `random_weights` makes it."""
    kind = BY_NAME[name]
    return store([as_matrices(raw, kind, (*raw.shape[:2], columns))], kind, columns, device)[0]


def _copies(name: str, raw: np.ndarray, columns: int, count: int, device: torch.device) -> Matrices:
    """`count` experts on the device, of which expert e is raw[e % len(raw)]."""
    few = on_device(name, raw, columns, device)
    memory = torch.cat(few.memory).repeat(ceil_div(count, len(raw)))
    table = address_table([memory], stored_bytes(few.kind, few.rows, columns))
    return replace(few, table=table[:count], memory=(memory,))


def random_epilogue(form: EpilogueForm, gated: bool, experts: int, rows: int, rng: np.random.Generator) -> Epilogue:
    """Draw one matmul's epilogue on the host. The parts of the layer's other matmul stay None."""
    scales: list[torch.Tensor | None] = [None] * 3
    biases = scales.copy()
    for index, part in enumerate((0, 1) if gated else (2,)):
        if form.scaled[index]:
            scales[part] = torch.from_numpy(rng.uniform(0.3, 0.45, experts).astype(np.float32))
        if form.biased[index]:
            drawn = rng.standard_normal((experts, rows), np.float32)
            if gated:  # some pass the activation's limits, but too few to hide a wrong product
                drawn[:, index::32] *= 8
            biases[part] = torch.from_numpy(drawn)
    return Epilogue(form.activation, scales, biases)


def with_epilogue(
    parts: Sequence[Matrices], epilogue: Epilogue, experts: torch.Tensor, rows: np.ndarray | slice = np.s_[:]
) -> list[Matrices]:
    """Give gate and up, or down, the constants of these experts and rows of an epilogue on the host."""
    device, attached = parts[0].table.device, []
    for part, matrices in zip((0, 1) if len(parts) == 2 else (2,), parts, strict=True):
        scales, biases = epilogue.scales[part], epilogue.biases[part]
        scales = None if scales is None else scales[experts].to(device)
        biases = None if biases is None else biases[experts][:, rows].contiguous().to(device)
        attached.append(replace(matrices, scales=scales, biases=biases, activation=epilogue.activation))
    return attached


def as_input(x: torch.Tensor, gated: bool, choice: Choice) -> torch.Tensor | Results:
    """Give rows the form in which an expert's matmul gets them. Down's are as gate and up would write them."""
    if gated or choice.path != MATVEC or not choice.tile.takes_fragments:
        return x
    spans = x.unflatten(1, (-1, STRIP))
    scales = spans.abs().amax(2).clamp_min(1e-30).log2().floor().exp2()
    return Results(in_fragment_order((spans / scales[:, :, None]).flatten(1)).half(), scales, STRIP)


def rows_written(out: Results, gated: bool, choice: Choice, rows: int) -> Results:
    """Return what an expert's matmul has written, with its columns in order and without padding."""
    is_fragments = gated and choice.path == MATVEC and choice.tile.takes_fragments
    return out._replace(values=(in_column_order(out.values) if is_fragments else out.values)[:, :rows])


class Case(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    parts: list[Matrices]
    checked: torch.Tensor  # some of the routes
    expected: torch.Tensor  # their rows in float64, from `gguf`'s values and the host's arithmetic


class Workload:
    def __init__(
        self, product: Product, experts: int, top_k: int, device: torch.device, form: EpilogueForm = PLAIN_FORM
    ) -> None:
        self._product, self._device, self._rng = product, device, np.random.default_rng(0)
        expert_bytes = sum(stored_bytes(BY_NAME[name], product.rows, product.columns) for name in product.types)
        self._experts = min(experts, _PATTERNS if interpreted(device) else max(_MOST_WEIGHT_BYTES // expert_bytes, 1))
        self._top_k = min(top_k, self._experts)
        self._check_fits(self._experts * expert_bytes)
        shape = (_PATTERNS, product.rows, product.columns)
        raws = [(name, random_weights(name, shape, self._rng)) for name in product.types]
        self._values = [values_of(name, raw).double() for name, raw in raws]
        parts = [_copies(name, raw, product.columns, self._experts, device) for name, raw in raws]
        self._epilogue = random_epilogue(form, product.gated, _PATTERNS, product.rows, self._rng)
        self._parts = with_epilogue(parts, self._epilogue, torch.arange(self._experts) % _PATTERNS)

    def _check_fits(self, weight_bytes: int) -> None:
        routes = 0 if interpreted(self._device) else _MOST_ROUTES
        needed = weight_bytes + 12 * routes * (self._product.rows + self._product.columns) + 3 * STAGING_BYTES
        if needed > (free := devices.free_bytes(self._device)):
            raise DeviceError(
                f"tuning {self._product} needs {needed / 2**30:.1f} GiB on {self._device}, "
                f"but {free / 2**30:.1f} GiB are free; close what else uses the card"
            )

    def cases(self, bucket: Bucket) -> list[Case]:
        """A candidate's time is the mean over these: even and skewed routing, or decode steps of 1 and 4 tokens."""
        small = interpreted(self._device)  # its timings mean nothing, so it gets little work
        if bucket == DECODE_STEPS:
            return [self._case(tokens, self._experts, 0) for tokens in _DECODE_LENGTHS[: 1 if small else None]]
        experts = max(min(self._experts, int(_MOST_ROUTES / bucket.typical)), self._top_k)
        tokens = 9 if small else max(round(bucket.typical * experts / self._top_k), 1)
        return [self._case(tokens, experts, skew) for skew in ((SKEW,) if small else (0, SKEW))]

    def _case(self, tokens: int, experts: int, skew: float) -> Case:
        ids = draw_routes(tokens, experts, self._top_k, skew, self._rng)
        fan_out = self._top_k if self._product.gated else 1
        generator = torch.Generator(self._device).manual_seed(tokens)
        x = torch.randn(ids.numel() // fan_out, self._product.columns, generator=generator, device=self._device)
        checked = torch.from_numpy(self._rng.permutation(ids.numel())[:_CHECKED_ROUTES])
        rows = x[checked.to(self._device) // fan_out].cpu().double()
        up = self._values[1] if self._product.gated else None
        expected = multiply_reference(rows, self._values[0], up, ids.flatten()[checked] % _PATTERNS, self._epilogue)
        parts = [replace(part, table=part.table[:experts]) for part in self._parts]
        return Case(pad_to_groups(x), ids.to(self._device), parts, checked.to(self._device), expected)


@functools.cache
def _warn_of_eager_timing(fault: str) -> None:
    _log.warning("the mat-vec's times include the host's launches, since %s", fault)


class Trial:
    """One candidate on some cases."""

    def __init__(self, cases: list[Case], choice: Choice) -> None:
        self._cases, self._choice, self._device = cases, choice, cases[0].x.device
        self._gated = len(cases[0].parts) == 2
        self._routes = [routes_for(case.ids, len(case.parts[0].table), choice, choice) for case in cases]
        self._inputs = [as_input(case.x, self._gated, choice) for case in cases]
        self._outs: list[Results] = [
            empty_results(case.ids.numel(), case.parts[0], self._gated, choice, exact=False) for case in cases
        ]

    def run(self) -> None:
        for case, x, routes, out in zip(self._cases, self._inputs, self._routes, self._outs, strict=True):
            multiply(x, case.parts[0], case.parts[1] if self._gated else None, routes, out, self._choice, exact=False)

    def error(self, replay: devices.Work | None = None) -> float:
        """The worst case's relative error; NaN if anything was left unwritten."""
        rows = self._cases[0].parts[0].rows
        for out in self._outs:  # the memory may still hold an earlier candidate's right answer
            out.values.fill_(torch.nan)
        (replay or self.run)()
        errors = []
        for case, out in zip(self._cases, self._outs, strict=True):
            written = rows_written(out, self._gated, self._choice, rows)
            if not written.values.isfinite().all():
                return torch.nan
            found = written.take(case.checked).cpu().double()
            errors.append((found - case.expected).norm() / case.expected.norm())
        return float(torch.stack(errors).max())

    def microseconds(self) -> float:
        if interpreted(self._device):
            began = time.perf_counter()
            self.run()
            return (time.perf_counter() - began) * 1e6 / len(self._cases)
        graph = devices.PiecewiseGraph(lambda breaks: self.run(), self._device)
        if self._choice.path == MATVEC:  # as in a decode step: launched one by one, these would time the host
            graph.capture(lambda run: self.error(run) <= TOLERANCE)
            if graph.fault:
                _warn_of_eager_timing(graph.fault)
        return float(do_bench(graph.run, warmup=2, rep=15, return_mode="median")) * 1e3 / len(self._cases)
