"""What `doctor` tries on a card: the checks, a graph, and the three prompt paths' speed."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ... import device as devices
from ...support.settings import PATHS
from ..formats.layouts import SUPPORTED
from ..gpu.norm import add_norm
from ..tiles import interpreted
from ..tuning.choosing import on_path
from ..tuning.problems import Product, bucket_of
from ..tuning.workload import Trial, Workload
from .selftest import run_checks
from .suites import FLASH_NEXT, MAIN_TYPES, SMALL, Shapes, standard

TIMED_LOAD = 80  # tokens per expert: a chunk of 4,096 in Flash-Next
_TIMED_EXPERTS = 64


def _shapes(device: torch.device) -> Shapes:
    return SMALL if interpreted(device) else FLASH_NEXT


def check_kernels(device: torch.device, show: bool) -> list[dict[str, Any]]:
    checks = standard(MAIN_TYPES if interpreted(device) else SUPPORTED, _shapes(device), device)
    first = checks[0].run(device)  # if Triton cannot start, one attempt shows it
    verdicts = {checks[0]: first} if first.error is None else run_checks(checks, device, show)[0]
    return [
        {"name": str(check), "path": check.path, "fault": fault or None, "error": None if fault else error}
        for check, (error, fault) in verdicts.items()
    ]


def graph_fault(device: torch.device) -> str:
    """Return why a `PiecewiseGraph` of a Triton kernel does not replay as it should. Empty if it does."""
    total, ones = torch.zeros(1, 256, device=device), torch.ones(1, 256, device=device)

    def add_one(breaks: devices.GraphBreaks) -> None:
        add_norm(total, ones, 1.0, ones[0], 1.0)

    def run_twice(run: devices.Work) -> object:
        total.zero_()
        run()
        run()
        return total.tolist()

    graph = devices.PiecewiseGraph(add_one, device)
    graph.capture(run_twice)
    return graph.fault


def time_paths(device: torch.device, failed: Collection[str | None]) -> dict[str, dict[str, float | None]]:
    """Microseconds by matmul and path, with the tiles in use. A path that has failed gets None."""
    shapes, times = _shapes(device), dict[str, dict[str, float | None]]()
    gate_up = Product(("IQ3_XXS",) * 2, shapes.expert_width, shapes.width)
    for product in (gate_up, Product(("IQ4_NL",), shapes.width, shapes.expert_width)):
        cases = Workload(product, min(shapes.experts, _TIMED_EXPERTS), shapes.top_k, device).cases(
            bucket_of(TIMED_LOAD)
        )
        times[str(product)] = {
            path: None
            if path in failed
            else round(Trial(cases, on_path(device, product, TIMED_LOAD, path)).microseconds(), 1)
            for path in PATHS[::-1]
        }
    return times
