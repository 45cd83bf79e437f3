"""`strata-triton autotune`."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

from ..support import settings
from ..support.errors import ArgumentError
from .arguments import Json
from .tables import aligned

_COLUMNS = ("matvec", *reversed(settings.PATHS))


def autotune(
    model: Annotated[str | None, typer.Argument(help="The model to tune for. By default, Flash-Next's shapes.")] = None,
    device: Annotated[str, typer.Option(help="auto, xpu:N or cuda:N.")] = "auto",
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="A later run goes on from there.")] = 300,
    again: Annotated[bool, typer.Option("--again", help="Also measure what has a stored result.")] = False,
    as_json: Json = False,
) -> None:
    """Find the fastest path and tile for each expert matmul on this GPU, and store them."""
    if not time_limit > 0:
        raise ArgumentError(f"--time-limit must be a positive number of seconds, not {time_limit:g}")
    from ..modelfile import open_headers

    file = None if model is None else open_headers(model)
    from ..tools import autotune as tuning

    report = tuning.autotune(tuning.layers_of(file), device, time_limit, again)
    print(json.dumps(report) if as_json else _table(report))
    if report["untuned"]:
        print(
            f"{report['status']}: {report['untuned']} cases are left; run autotune once more to go on", file=sys.stderr
        )
    if report["status"] == "interrupted":
        raise typer.Exit(130)


def _table(report: dict[str, Any]) -> str:
    rows = [("product", "tokens/expert", *_COLUMNS, "best", "speed-up", "error")]
    for result in report["results"]:
        paths, best = result["paths"], result["best"]
        absent = {path: "failed" if (path == "matvec") == (result["load"] == "window") else "" for path in _COLUMNS}
        times = [f"{paths[path]['microseconds']:.1f}" if path in paths else absent[path] for path in _COLUMNS]
        speedup = f"{result['speedup']:.2f}x" if result["speedup"] else ""
        error = f"{paths[best]['error']:.1e}" if best else ""
        rows.append((result["product"], result["load"], *times, best or "none", speedup, error))
    return "\n".join(
        [
            f"{report['device']}, driver {report['driver']}, Triton {report['triton']}",
            *aligned(rows),
            "Times are in microseconds. The speed-up is the best path's over onemkl, and its error is relative.",
            f"Stored in {report['file']}",
        ]
    )
