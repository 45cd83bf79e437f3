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

from . import decode_cost, driver, judge, opencl
from .cards import CARDS
from .judge import CPU, Finding, Task


@triton.jit
def _cube_in_float64(values):
    wide = tl.load(values).to(tl.float64)
    tl.store(values, wide * wide * wide)


@triton.jit
def _reverse_without_a_fence(values):
    index = tl.arange(0, 128)
    tl.store(values + index, index.to(tl.float32))
    tl.debug_barrier()
    tl.store(values + 128 + index, tl.load(values + 127 - index))


def _faults_of_kernel(kernel, card, **how):
    driver.pretend(card)
    (variant,) = launching.dry_run(lambda: launching.launch(kernel, (1,), torch.zeros(256)))
    return judge.inspect(variant, card, "", **how).faults


def _faults(check, runs=False):
    return [fault for *_, found in judge.carry_out(Task(check, runs), CARDS["battlemage"]) for fault in found.faults]


def run():
    battlemage, alchemist = CARDS["battlemage"], CARDS["alchemist"]
    # The driver gets a card without float64, and ocloc one with it.
    mismatched = battlemage._replace(simulated=alchemist.simulated)
    found = {
        "it uses float64": _faults_of_kernel(_cube_in_float64, alchemist),
        "Level Zero does not build it": _faults_of_kernel(_cube_in_float64, mismatched, by_driver=True),
        "does not fence global memory": _faults_of_kernel(_reverse_without_a_fence, battlemage),
    }
    decode_check, fused, *_ = suites.expert_checks("IQ4_NL", suites.SMALL, CPU)
    found["a default spills"] = _faults(replace(fused, choice=Choice("xmx", Tile(64, 128, 1, 8, 1, 128))))
    one_row = replace(
        suites.expert_checks("IQ2_XXS", suites.FLASH_NEXT, CPU)[0], choice=Choice("matvec", Tile(1, 8, 16, 8))
    )
    costly = decode_cost.measure("IQ2_XXS", "gate/up", one_row).faults
    found |= {"under 16 bytes at a time": costly, "over 24 instructions a byte": costly}
    with mock.patch.object(matvec, "uses_ptx", lambda device: True):
        found["only CUDA has"] = _faults(decode_check)
    shifted = opencl.DPAS_SOURCE.replace("factors[inner]", "factors[inner ^ 1]")
    with mock.patch.object(opencl, "DPAS_SOURCE", shifted):  # on a tile that no other check loads
        found["differs from its reference"] = _faults(
            replace(fused, choice=Choice("xmx", Tile(16, 32, 1, 2))), runs=True
        )
    return [
        (
            CARDS["battlemage"],
            planted,
            Finding(f"planted: {planted}", [] if planted in str(faults) else [f"it was missed: {faults}"]),
        )
        for planted, faults in found.items()
    ]
