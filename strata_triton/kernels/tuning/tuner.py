"""Compile a matmul's candidates, check each against the reference, and time those that pass."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton

from ... import device as devices
from ...support import settings
from ...support.errors import DeviceError, reason_for
from ...support.progress import Advance
from ..epilogue import PLAIN_FORM, EpilogueForm
from ..gpu.launching import Variant, compile_in_parallel, dry_run
from .candidates import candidates
from .problems import TOLERANCE, Bucket, Choice, Measurement, Outcome, Problem, Product, fastest
from .workload import Case, Trial, Workload

_log = logging.getLogger(__name__)


class Skipped(NamedTuple):
    problem: Problem
    choice: Choice
    reason: str


class Tuner:
    def __init__(self, device: torch.device, deadline: float, advance: Advance) -> None:
        """`deadline` is on the monotonic clock. `advance` gets 2 per problem: 1 for compiling and 1 for timing."""
        self._device, self._deadline, self._advance = device, deadline, advance
        self.skipped: list[Skipped] = []

    def tune(
        self, product: Product, experts: int, top_k: int, buckets: Sequence[Bucket], form: EpilogueForm = PLAIN_FORM
    ) -> Iterator[tuple[Problem, Outcome]]:
        """Yield each problem as it is finished. At the deadline, raise TimeoutError."""
        self._check_time()
        workload, family = Workload(product, experts, top_k, self._device, form), devices.family(self._device)
        needs: dict[Problem, dict[Choice, list[Variant]]] = {}
        for bucket in buckets:
            problem, cases = Problem(product, bucket), workload.cases(bucket)
            needs[problem] = {choice: self._variants(cases, choice) for choice in candidates(family, problem)}
        variants = {variant: None for choices in needs.values() for needed in choices.values() for variant in needed}
        if not variants:  # the interpreter compiles nothing
            self._advance(len(buckets))
        failures = compile_in_parallel(
            variants, self._device, lambda count: self._advance(count * len(buckets) / len(variants)), self._deadline
        )
        for problem, choices in needs.items():
            began, cases = time.monotonic(), workload.cases(problem.bucket)  # made anew: VRAM is planned for one bucket
            outcome: Outcome = {}
            for choice, needed in choices.items():
                self._check_time()
                if broken := [failures[variant] for variant in needed if variant in failures]:
                    self._skip(problem, choice, f"it does not compile ({reason_for(broken[0])})")
                elif found := self._measure(problem, cases, choice):
                    best = outcome.get(choice.path, found)
                    outcome[choice.path] = min(best, found, key=lambda measured: measured.microseconds)
            self._announce(problem, outcome, time.monotonic() - began)
            self._advance(1)
            yield problem, outcome

    def _variants(self, cases: list[Case], choice: Choice) -> list[Variant]:
        return dry_run(lambda: Trial(cases, choice).run())

    def _measure(self, problem: Problem, cases: list[Case], choice: Choice) -> Measurement | None:
        try:
            trial = Trial(cases, choice)
            error = trial.error()
        except (triton.TritonError, DeviceError) as failure:
            self._skip(problem, choice, f"it does not start ({reason_for(failure)})")
            return None
        if not error <= TOLERANCE:
            self._skip(problem, choice, f"it does not match the reference (relative error {error:.1e})")
            return None
        return Measurement(choice.tile, round(trial.microseconds(), 1), float(f"{error:.1e}"))

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError

    def _skip(self, problem: Problem, choice: Choice, reason: str) -> None:
        if all((old.problem.product, old.choice) != (problem.product, choice) for old in self.skipped):
            _log.warning("skipped %s %s for %s: %s", choice.path, choice.tile, problem.product, reason)
        self.skipped.append(Skipped(problem, choice, reason))

    def _announce(self, problem: Problem, outcome: Outcome, seconds: float) -> None:
        if outcome and settings.current().print_autotuning:
            path = fastest(outcome)
            print(
                f"Triton autotuning for {problem.product}, load {problem.bucket.name}, finished after {seconds:.2f}s; "
                f"best config selected: {path}, {outcome[path].tile.config(self._device)};",
                file=sys.stderr,
            )
