"""Dense layers and the expert layer, from the mat-vec or one of the three GEMMs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from ...device import phases
from ..epilogue import NO_EPILOGUE, Epilogue
from ..expert_shape import Arriving, ExpertPass
from ..formats.layouts import STRIP
from ..matrices import DECODE_ROWS, Matrices, pad_to_groups, padded_columns
from ..paths import PathRules
from ..scaled import CastRows, Results
from ..tiles import fragment_run, routes_per_program
from ..tuning.choosing import choose, choose_dense
from ..tuning.problems import MATVEC, Choice
from .cast import Activations, cast_rows, interleaved
from .dense_rows import MOST_PARTS, multiply_rows, project_stacked
from .gemm import gemm
from .launching import note_call
from .library import library_gemm, library_linear
from .matvec import matvec
from .routing import SharedRoutes, SortedRoutes, combine, combine_reference, list_members, sort_routes
from .staged import staged_gemm
from .staged_dense import staged_linear

_GEMMS = {"xmx": gemm, "xmx-staged": staged_gemm, "onemkl": library_gemm}


def linear(x: torch.Tensor | CastRows, parts: Sequence[Matrices], exact: bool, chunk: int = 0) -> torch.Tensor:
    """`x` times the transpose of the parts, which are stacked along their rows.

    In a decode step, `CastRows` must be fragments for a tile that takes them.
    """
    rows = x if isinstance(x, CastRows) else Activations(pad_to_groups(x))
    tokens = rows.values.shape[0]
    out = torch.empty(tokens, sum(part.rows for part in parts), dtype=torch.float32, device=rows.values.device)
    start, together = 0, MOST_PARTS if (chunk or tokens) <= DECODE_ROWS else 1
    for first in range(0, len(parts), together):
        batch, columns = parts[first : first + together], out[:, start:] if start else out
        if len(batch) > 1:
            project_stacked(rows, batch, columns, exact)
        else:
            project(rows, batch[0], columns, choose_dense(batch[0], chunk or tokens, exact), exact)
        start += sum(part.rows for part in batch)
    return out


def project(x: Activations | CastRows, weights: Matrices, out: torch.Tensor, choice: Choice, exact: bool) -> None:
    """Multiply by one dense matrix, into the first columns of `out`."""
    note_call(project, x, weights, out, choice, exact)
    if choice.path == MATVEC:
        multiply_rows(x, [weights], out, choice.tile)
    elif choice.path == "xmx-staged":
        staged_linear(x, weights, out, choice.tile)
    elif choice.path != "xmx":
        library_linear(x, weights, out, exact)
    elif choice.splits == 1:
        gemm(x, weights, Results(out), choice.tile, exact)
    else:
        terms = out.new_empty(choice.splits, out.shape[0], weights.rows)
        gemm(x, weights, Results(terms.flatten(0, 1)), choice.tile, exact, splits=choice.splits)
        torch.sum(terms, 0, out=out[:, : weights.rows])


def linear_reference(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return x @ weights.T


def empty_results(routes: int, weights: Matrices, gated: bool, choice: Choice, exact: bool) -> Results:
    """Allocate what `multiply` writes. Gate and up's rows are padded with zeros, ready for the next matmul."""
    device, width = weights.table.device, padded_columns(weights.rows) if gated else weights.rows
    if gated and choice.path == MATVEC and choice.tile.takes_fragments:
        values = CastRows.empty(routes, width, False, device).values
        return Results(values, torch.empty(routes, width // STRIP, device=device, dtype=torch.float32), STRIP)
    if width != weights.rows:
        return Results(torch.zeros(routes, width, dtype=torch.float32, device=device))
    return Results.empty(routes, width, 0 if gated or exact or choice.path == MATVEC else choice.tile.rows, device)


def multiply(
    x: torch.Tensor | CastRows | Results,
    weights: Matrices,
    up: Matrices | None,
    routes: SharedRoutes | SortedRoutes,
    out: Results,
    choice: Choice,
    exact: bool,
) -> None:
    """One matmul of the expert layer. Down's `x` is what gate and up have written."""
    note_call(multiply, x, weights, up, routes, out, choice, exact)
    if isinstance(routes, SortedRoutes):
        rows = x if isinstance(x, CastRows) else Activations(x.values if isinstance(x, Results) else x)
        _GEMMS[choice.path](rows, weights, out, choice.tile, exact, routes, up)
    else:
        assert not isinstance(x, CastRows)
        matvec(x, weights, out, choice.tile, exact, routes, up)


def routes_for(ids: torch.Tensor, experts: int, first: Choice, second: Choice) -> SharedRoutes | SortedRoutes:
    """Group the routes by expert, as the layer's two matmuls take them."""
    if first.path == MATVEC:
        if len(ids) == 1:  # a single token's routes share no expert
            return SharedRoutes(ids, None)
        return SharedRoutes(ids, list_members(ids, routes_per_program(first.tile), None, 0)[0])
    phases.begin("sort")
    return sort_routes(ids, experts, (first.tile.tokens, second.tile.tokens))


def multiply_reference(
    x: torch.Tensor,
    weights: torch.Tensor,
    up: torch.Tensor | None,
    ids: torch.Tensor,
    epilogue: Epilogue = NO_EPILOGUE,
) -> torch.Tensor:
    """Compute what `multiply` does from dequantized experts, in the precision of the arguments.

    Of the epilogue it takes gate's and up's part, or without `up` down's.
    """
    results = x.new_zeros(ids.numel(), weights.shape[1])
    for expert in ids.unique().tolist():
        routes = (ids.flatten() == expert).nonzero().flatten()
        rows = x[routes // (ids.numel() // len(x))]
        if up is None:
            results[routes] = epilogue.reference(2, expert, rows @ weights[expert].T)
        else:
            both = (epilogue.reference(part, expert, rows @ it[expert].T) for part, it in enumerate((weights, up)))
            results[routes] = epilogue.activation.reference(*both)
    return results


def expert_ffn(
    x: torch.Tensor,
    gate: Matrices,
    up: Matrices,
    down: Matrices,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    exact: bool,
    rules: PathRules,
) -> torch.Tensor:
    return combine(expert_rows(x, [(gate, up, down)], ids, exact, rules, len(x)), ids, routing_weights, len(gate.table))


def cast_for_peers(x: torch.Tensor, exact: bool) -> CastRows:
    return cast_rows(Activations(pad_to_groups(x)), torch.float32 if exact else torch.float16)


def reorder_for(x: CastRows, gate: Matrices, up: Matrices, routes: int, rules: PathRules) -> CastRows:
    choice = choose((gate, up), routes / len(gate.table), x.values.dtype == torch.float32, rules)
    step, run = (choice.tile.groups, fragment_run(gate.table.device)) if choice.path == "xmx" else (1, 32)
    return CastRows(interleaved(x.values, step, run), x.scales, run)


def expert_rows(
    x: torch.Tensor | CastRows,
    passes: Iterable[ExpertPass],
    ids: torch.Tensor,
    exact: bool,
    rules: PathRules,
    chunk: int,
    arriving: Arriving | None = None,
) -> Results:
    x, count, results = x if isinstance(x, CastRows) else pad_to_groups(x), ids.numel(), None
    hits: SharedRoutes | None = None
    routes: SharedRoutes | SortedRoutes
    for gate, up, down in passes:
        if results is None:
            experts = len(gate.table)
            load = None if chunk <= DECODE_ROWS and not rules.decode_too else chunk * ids.shape[1] / experts
            first, second = choose((gate, up), load, exact, rules), choose((down,), load, exact, rules)
            if arriving and arriving.missed is not None and load is None:
                tables = list_members(ids, routes_per_program(first.tile), arriving.missed, arriving.first)
                hits, routes = (SharedRoutes(ids, members) for members in tables)
            else:
                routes = routes_for(ids, experts, first, second)
            if arriving and isinstance(routes, SharedRoutes):
                routes = routes._replace(is_arriving=True)
            hidden = empty_results(count, gate, True, first, exact)
            results = empty_results(count, down, False, second, exact)
        if hits:  # they are computed while the misses cross the bus
            multiply(x, gate, up, hits, hidden, first, exact)
            multiply(hidden, down, None, hits, results, second, exact)
        if arriving and arriving.before_gate_up:
            arriving.before_gate_up()
        phases.begin("gate/up", first.path)
        multiply(x, gate, up, routes, hidden, first, exact)
        if arriving:
            arriving.before_down()
        phases.begin("down", second.path)
        multiply(hidden, down, None, routes, results, second, exact)
    assert results
    phases.begin("sum")
    return results


def experts_wait_for_host(
    gate: Matrices, up: Matrices, down: Matrices, routes: int, exact: bool, rules: PathRules
) -> bool:
    """Return whether `expert_ffn` would wait for the host, in a prefill chunk with so many routes."""
    return any(
        choose(parts, routes / len(gate.table), exact, rules).path == "onemkl" for parts in ((gate, up), (down,))
    )


def expert_ffn_reference(
    x: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    ids: torch.Tensor,
    routing_weights: torch.Tensor,
    epilogue: Epilogue = NO_EPILOGUE,
) -> torch.Tensor:
    hidden = multiply_reference(x, gate, up, ids, epilogue)
    return combine_reference(multiply_reference(hidden, down, None, ids, epilogue), ids, routing_weights, len(gate))
