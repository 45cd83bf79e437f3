"""`strata-triton doctor`."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from .. import __version__
from ..api import generate
from .arguments import Json

_PROMPT = "The sky is blue because sunlight is scattered by the air, and at sunset it turns"  # over 8 tokens
_MOST_FAILURES_SHOWN = 12


def doctor(
    model: Annotated[str | None, typer.Argument(help="Also check this model's kernels, and make some text.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, xpu:N or cuda:N.")] = "auto",
    as_json: Json = False,
) -> None:
    """Check the installation and the kernels on this GPU, and print what a bug report needs."""
    from logging.handlers import BufferingHandler

    from ..modelfile import open_headers
    from ..tools.doctor import examine

    if model is not None:
        open_headers(model)  # a wrong name is reported before the long work

    def reply_on(name: str) -> str:
        assert model
        return generate(model, _PROMPT, device=name, temperature=0, max_tokens=12).text

    log, warnings = logging.getLogger("strata_triton"), BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    log.addHandler(warnings)
    try:
        report = {"version": __version__} | examine(device, None if model is None else reply_on)
    finally:
        log.removeHandler(warnings)
    report["warnings"] = list(dict.fromkeys(record.getMessage() for record in warnings.buffer))
    print(json.dumps(report) if as_json else "\n".join([*_findings(report), "", *_bug_report(report)]))
    raise typer.Exit(0 if report["ok"] else 1)


def _findings(report: dict[str, Any]) -> Iterator[str]:
    for fault in report["faults"]:
        yield f"Fault: {fault['cause']}."
        yield f"  Remedy: {fault['remedy']}"
    if not report["ok"]:
        yield "Not ready."
    elif report["checks"]:
        yield f"Ready: all {len(report['checks'])} checks pass on {report['device']}."
    else:
        yield "Ready to run on the CPU. The Triton kernels were not checked: that takes a GPU, or TRITON_INTERPRET=1."


def _pairs(values: dict[str, Any], between: str = " ") -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def _bug_report(report: dict[str, Any]) -> Iterator[str]:
    checks, failed = report["checks"], [check for check in report["checks"] if check["fault"]]
    worst = max((check["error"] for check in checks if not check["fault"]), default=0)
    rows = [
        ("strata-triton", report["version"]),
        ("system", f"{report['system']}, Python {report['python']}"),
        ("packages", _pairs(report["packages"])),
        ("torch build", report["torch_build"] or "unknown"),
        ("IPEX in use", report["ipex_in_use"] or "no"),
        ("C++ compiler", report["compiler"] or "none"),
        ("switches", _pairs(report["switches"], "=")),
        ("Intel on PCI", ", ".join(report["intel_gpus"]) or "none"),
        ("others on PCI", ", ".join(report["other_gpus"])),
        *[("GPU", _pairs(gpu)) for gpu in report["gpus"]],
        ("device", report["device"] or "none"),
        ("checks", checks and f"{len(checks) - len(failed)} of {len(checks)} pass, with errors up to {worst:.1e}"),
        *[("failed", f"{check['name']} {check['fault']}") for check in failed[:_MOST_FAILURES_SHOWN]],
        ("graph", report["graph"]),
        *[
            ("microseconds", f"{product}: {_pairs({path: time or 'failed' for path, time in times.items()})}")
            for product, times in report["microseconds"].items()
        ],
        ("reply", report["reply"] is not None and ascii(report["reply"])),
        *[("warning", warning) for warning in report["warnings"]],
        *[("fault", fault["cause"]) for fault in report["faults"]],
    ]
    yield "For a bug report, paste this:"
    yield "```text"
    yield from (f"{label:14} {text}" for label, text in rows if text)
    yield "```"
