"""Faults planted on purpose. A check that does not find them proves nothing."""

from dataclasses import replace
from unittest import mock

import torch
import triton
import triton.language as tl

from strata_triton.kernels.gpu import launching, matvec
from strata_triton.kernels.parity import suites
from strata_triton.kernels.tiles import Tile
from strata_triton.kernels.tuning.problems import Choice

from . import driver, judge, opencl
from .cards import CARDS
from .judge import CPU, Finding, Task


@triton.jit
def _cube_in_float64(values):
    wide = tl.load(values).to(tl.float64)
    tl.store(values, wide * wide * wide)


def _faults(check, runs=False):
    return [fault for *_, found in judge.carry_out(Task(check, runs), CARDS["battlemage"]) for fault in found.faults]


def run():
    driver.pretend(CARDS["alchemist"])
    (variant,) = launching.rehearse(lambda: launching.launch(_cube_in_float64, (1,), torch.zeros(1)))
    found = {"it uses float64": judge.inspect(variant, CARDS["alchemist"], "").faults}

    driver.pretend(CARDS["battlemage"])
    window, fused, *_ = suites.expert_checks("IQ4_NL", suites.SMALL, CPU)
    found["a default spills"] = _faults(replace(fused, choice=Choice("xmx", Tile(64, 128, 1, 8, 1, 128))))
    with mock.patch.object(matvec, "uses_ptx", lambda device: True):
        found["only CUDA has"] = _faults(window)
    shifted = opencl.DPAS_SOURCE.replace("factors[inner]", "factors[inner ^ 1]")
    with mock.patch.object(opencl, "DPAS_SOURCE", shifted):  # on a tile that no other check loads
        found["differs from its twin"] = _faults(replace(fused, choice=Choice("xmx", Tile(16, 32, 1, 2))), runs=True)
    return [
        (
            CARDS["battlemage"],
            planted,
            Finding(f"planted: {planted}", [] if planted in str(faults) else [f"it was missed: {faults}"]),
        )
        for planted, faults in found.items()
    ]
