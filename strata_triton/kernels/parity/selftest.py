"""Compile what a model launches, and check it before it makes any text."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import torch

from ... import device as devices
from ...support.errors import DeviceError
from ...support.progress import progress
from ..gpu.compile_workers import running_workers
from ..gpu.launching import Variant, advice_for, compile_in_parallel, launch_failure
from ..tuning import choosing
from .check import Check, Verdict
from .ledger import Ledger
from .suites import record
from .weights import Expand

_log = logging.getLogger(__name__)

_FEW_CHECKS = 24
_NORM_WEIGHTS = Expand("F32", 256)  # they are read while loading, outside any dry run


def run_checks(
    checks: Sequence[Check], device: torch.device, show: bool, also: Sequence[Variant] = ()
) -> tuple[dict[Check, Verdict], dict[Variant, Exception]]:
    """Compile the checks' kernels and `also` in parallel, and run them. Return verdicts and compile errors."""
    with running_workers(also if len(checks) > _FEW_CHECKS else (), device):  # with few, most binaries are on disk
        variants = dict.fromkeys([*also, *(variant for check in checks for variant in check.variants(device))])
        with progress("Compiling kernels", len(variants), show) as advance:
            failures = compile_in_parallel(variants, device, advance)
    verdicts = {}
    with progress("Checking kernels", len(checks), show) as advance:
        for check in checks:
            verdicts[check] = check.run(device)
            advance(1)
    return verdicts, failures


def compile_and_check(work: Callable[[], object], device: torch.device, show: bool) -> None:
    """A prompt path that fails is set aside, and `work` gets a new dry run without it. Other failures raise."""
    stored, fresh = Ledger(device), dict[Check, Verdict]()
    while True:
        checks, variants = record(work)
        checks = [_NORM_WEIGHTS, *checks]
        waiting = [check for check in checks if check not in fresh and stored.get(check) is None]
        verdicts, failures = run_checks(waiting, device, show, variants)
        stored.add(verdicts)
        fresh |= verdicts
        known = {check: fresh.get(check) or stored.get(check) for check in checks}
        if not (faults := {check: verdict.fault for check, verdict in known.items() if verdict and verdict.fault}):
            break
        _set_aside(faults, device)
    if fresh:
        devices.release_cached(device)
    for variant, error in failures.items():
        raise launch_failure(variant.kernel, device, error) from error


def _set_aside(faults: dict[Check, str], device: torch.device) -> None:
    where, advice = devices.describe(device), "run strata-triton doctor on this model, and report what it prints"
    by_path = {check.path: f"{check} {fault}" for check, fault in reversed(faults.items())}
    if None in by_path:
        remedy = advice_for(device) or f"update the driver and torch, or use device 'cpu'; {advice}"
        raise DeviceError(f"on {where}, {by_path[None]}; {remedy}")
    for path, fault in by_path.items():
        assert path
        _log.warning("the %s path is set aside on %s, so prompts may be slower: %s; %s", path, where, fault, advice)
        choosing.set_aside(device, path)
