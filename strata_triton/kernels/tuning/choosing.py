"""Look up a product's path and tile: the user's results, else the shipped ones, else the family's default."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from ... import device as devices
from ...errors import DeviceError
from ..matrices import Matrices
from ..paths import PathRules
from ..tiles import gemm_tile
from . import table
from .candidates import default_path, tiles_for
from .problems import MATVEC, WINDOWS, Choice, Outcome, Problem, Product, bucket_of, fastest

UNTUNED_GATE_UP_MAX = 250  # tokens per expert; where the library overtook the staged GEMM in Strata, on an A770


def choose(parts: Sequence[Matrices], load: float | None, exact: bool, rules: PathRules) -> Choice:
    """`load` is None for a decode window. Nothing is ever timed here."""
    product = Product(tuple(part.kind.name for part in parts), parts[0].rows, parts[0].columns)
    limit = UNTUNED_GATE_UP_MAX if rules.gate_up_max is None else rules.gate_up_max
    return _choose(parts[0].table.device, Problem(product, bucket_of(load)), (load or 0) > limit, exact, rules)


@functools.cache
def _choose(device: torch.device, problem: Problem, past_limit: bool, exact: bool, rules: PathRules) -> Choice:
    family = devices.family(device)
    outcome = None if exact else _known(device).get(problem)  # float32 products are not tuned
    path = MATVEC if problem.bucket == WINDOWS else _path(family, problem, outcome, past_limit, rules)
    if outcome is None:
        return Choice(
            path, gemm_tile(device, exact) if exact and path != MATVEC else tiles_for(family, problem, path)[0]
        )
    if path not in outcome:
        raise DeviceError(
            f"autotune found no {path} kernel that works for {problem.product} on {device}; "
            + ("leave the path to 'auto', or " if outcome else "")
            + "update the driver or Triton, and run strata-triton autotune --again"
        )
    return Choice(path, outcome[path].tile)


def _path(family: str, problem: Problem, outcome: Outcome | None, past_limit: bool, rules: PathRules) -> str:
    path = rules.path
    if path == "auto":
        path = fastest(outcome) if outcome else default_path(family)
    if path != "xmx-staged" or not problem.product.gated:
        return path
    if rules.gate_up_max is None and outcome and path in outcome:
        return fastest({name: best for name, best in outcome.items() if name != "xmx"})
    return "onemkl" if past_limit else path


@functools.cache
def _known(device: torch.device) -> table.Table:
    key = table.Key.of(device)
    return table.shipped(key) | table.stored(key)


def forget() -> None:
    """Read the tables again at the next choice."""
    _known.cache_clear()
    _choose.cache_clear()
