"""Look up a matmul's path and tile: the user's results, else the shipped ones, else the family's default."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from ... import device as devices
from ...support.errors import DeviceError
from ...support.ggml_types import GgmlType
from ..formats.layouts import GROUP
from ..matrices import DECODE_ROWS, Matrices
from ..paths import PathRules
from ..tiles import ceil_div, dense_splits, dense_tile, staged_dense_tile
from . import table
from .candidates import default_path, exact_tile, tiles_for
from .problems import DECODE_STEPS, DENSE_PATHS, MATVEC, Choice, Outcome, Problem, Product, bucket_of, fastest

UNTUNED_GATE_UP_MAX = 250  # tokens per expert; where the library overtook the staged GEMM in Strata, on an A770

_set_aside: defaultdict[torch.device, set[str]] = defaultdict(set)


def choose(parts: Sequence[Matrices], load: float | None, exact: bool, rules: PathRules) -> Choice:
    """Choose a matmul's path and tile. `load` is None for a decode step. Nothing is ever timed here."""
    product = Product.of(parts)
    limit = UNTUNED_GATE_UP_MAX if rules.gate_up_max is None else rules.gate_up_max
    return _choose(parts[0].table.device, Problem(product, bucket_of(load)), (load or 0) > limit, exact, rules)


@functools.cache
def _choose(device: torch.device, problem: Problem, past_limit: bool, exact: bool, rules: PathRules) -> Choice:
    outcome = None if exact else _known(device).get(problem)  # float32 matmuls are not tuned
    path = MATVEC if problem.bucket == DECODE_STEPS else _path(device, problem, outcome, past_limit, rules)
    if exact:
        return Choice(path, exact_tile(device, problem, path))
    if outcome is not None and path not in outcome and not _set_aside[device]:
        raise DeviceError(
            f"autotune found no {path} kernel that works for {problem.product} on {device}; "
            + ("leave the path to 'auto', or " if outcome else "")
            + "update the driver or Triton, and run strata-triton autotune --again"
        )
    return _with_tile(device, problem, outcome, path)


def _with_tile(device: torch.device, problem: Problem, outcome: Outcome | None, path: str) -> Choice:
    if outcome and path in outcome:
        return Choice(path, outcome[path].tile)
    return Choice(path, tiles_for(devices.family(device), problem, path)[0])


def on_path(device: torch.device, product: Product, load: float | None, path: str) -> Choice:
    """The tile that a path would run with, even if that path has failed."""
    problem = Problem(product, bucket_of(load))
    return _with_tile(device, problem, _known(device).get(problem), path)


def _path(device: torch.device, problem: Problem, outcome: Outcome | None, past_limit: bool, rules: PathRules) -> str:
    usable = {path: best for path, best in (outcome or {}).items() if path not in _set_aside[device]}
    if rules.path != "auto":
        path = _first_usable(device, (rules.path,))
    else:
        path = fastest(usable) if usable else _default(device, problem.bucket.paths)
    if path != "xmx-staged" or not problem.product.gated:
        return path
    if rules.gate_up_max is None and path in usable:
        return fastest({name: best for name, best in usable.items() if name != "xmx"})
    return "onemkl" if past_limit and "onemkl" not in _set_aside[device] else path


def _default(device: torch.device, paths: tuple[str, ...]) -> str:
    preferred = default_path(devices.family(device))
    return _first_usable(device, sorted(paths, key=lambda path: path != preferred))


def _first_usable(device: torch.device, paths: Sequence[str]) -> str:
    for path in paths:
        if path not in _set_aside[device]:
            return path
    raise DeviceError(
        f"{' and '.join(paths)} failed the kernels' check on {devices.describe(device)}; "
        + ("leave the path to 'auto', or " if len(paths) == 1 else "")
        + "update the driver and torch; strata-triton doctor on this model checks again"
    )


def choose_dense(weights: Matrices, tokens: int, exact: bool) -> Choice:
    """Dense layers are not tuned, and no switch names their path."""
    return _choose_dense(weights.table.device, weights.kind, weights.rows, weights.columns, tokens, exact)


@functools.lru_cache(256)
def _choose_dense(device: torch.device, kind: GgmlType, rows: int, columns: int, tokens: int, exact: bool) -> Choice:
    path = MATVEC if tokens <= DECODE_ROWS else _default(device, DENSE_PATHS)
    may_stage = path == "xmx" and not exact and "xmx-staged" not in _set_aside[device]
    if may_stage and (staged := staged_dense_tile(device, rows, columns, tokens)):
        return Choice("xmx-staged", staged)
    tile = dense_tile(device, kind, rows, columns, tokens, exact)
    return Choice(
        path, tile, dense_splits(device, tile, rows, ceil_div(columns, GROUP), tokens) if path == "xmx" else 1
    )


def set_aside(device: torch.device, path: str) -> None:
    """For the rest of this process, `path` is not chosen on `device`, and asking for it is an error."""
    _set_aside[device].add(path)
    forget()


@functools.cache
def _known(device: torch.device) -> table.Table:
    key = table.Key.of(device)
    return still_usable(device, table.shipped(key) | table.stored(key))


def still_usable(device: torch.device, known: table.Table) -> table.Table:
    """Leave out the results for another form of a decode step's matmul than the one that the card takes."""
    family = devices.family(device)
    return {
        problem: outcome
        for problem, outcome in known.items()
        if MATVEC not in outcome
        or outcome[MATVEC].tile.takes_fragments == tiles_for(family, problem, MATVEC)[0].takes_fragments
    }


def forget() -> None:
    """Read the tables again at the next choice."""
    _known.cache_clear()
    _choose.cache_clear()
    _choose_dense.cache_clear()
