"""Hold a check's binaries to the rules for a card, and run it."""

import re
from typing import NamedTuple

import torch

from strata_triton.kernels.parity.check import Check
from strata_triton.support.errors import reason_for

from . import driver, native, spirv

CPU = torch.device("cpu")
SCRATCH_LIMIT = 256 << 10  # per thread; the driver refuses more
_CUDA_ONLY = re.compile(r"inline_asm|\basm\b|nvvm|__nv_")
_FLOAT16_DOT = re.compile(r"tt\.dot .*xf16> \*")


class Task(NamedTuple):
    check: Check
    runs: bool  # on the CPU, against its reference; otherwise it is only compiled
    default: bool = True  # the tuner's other candidates may spill
    by_driver: bool = False  # whether Level Zero builds it too


class Finding(NamedTuple):
    """What was found of one binary, or of one run."""

    subject: str
    faults: list
    kernel: str = ""
    code: native.Native | None = None
    ran: tuple = ()  # the kernels that a run launched
    error: float | None = None
    by_driver: bool = False
    cost: tuple | None = None  # of an inner loop


def inspect(variant, card, subject, default=True, by_driver=False):
    name = variant.kernel.__name__
    try:
        binary = variant.compile(CPU)
    except Exception as error:
        return Finding(subject, [f"Triton does not compile it ({reason_for(error)})"], name)
    faults = []
    if _CUDA_ONLY.search(binary.asm["ttir"] + binary.asm["llir"]):
        faults.append("it holds assembly or a call that only CUDA has")
    if spirv.uses_float64(binary.kernel):  # Alchemist has none, and shares the kernels' source
        faults.append("it uses float64")
    if "gpu.barrier" in binary.asm["ttir"] and not spirv.fences_global_memory(binary.kernel):
        faults.append("its barrier does not fence global memory")
    try:
        code = native.build(binary.kernel, binary.name, binary.metadata.build_flags, card)
    except RuntimeError as error:
        return Finding(subject, [*faults, f"IGC does not compile it ({reason_for(error)})"], name)
    if code.scratch > SCRATCH_LIMIT:
        faults.append("it passes the scratch limit")
    if card.family == "battlemage" and _FLOAT16_DOT.search(binary.asm["ttir"]) and not code.dpas:
        faults.append("its float16 dot has no dpas")
    spills = code.spilled or code.rebuilt
    if by_driver:
        try:
            spills = native.spill_in_the_driver(binary.kernel, binary.name, code.flags, card) or spills
        except RuntimeError as error:
            faults.append(f"Level Zero does not build it ({reason_for(error)})")
    if card.family == "battlemage" and default and spills:
        faults.append("a default spills")
    return Finding(subject, faults, name, code, by_driver=by_driver)


def carry_out_all(work):
    return [finding for task, card in work for finding in carry_out(task, card)]


def carry_out(task, card):
    """Each finding comes with its card, and with a key, since many checks share a binary."""
    driver.pretend(card)
    check, variants = task.check, task.check.variants(CPU)
    subject = f"{check} {' '.join(map(str, check.choice.tile))}" if hasattr(check, "choice") else str(check)
    findings = [
        (card, repr(variant), inspect(variant, card, subject, task.default, task.by_driver)) for variant in variants
    ]
    if task.runs:
        error, fault = check.run(CPU)
        names = tuple(variant.kernel.__name__ for variant in variants)
        findings.append((card, repr(check), Finding(subject, [f"it {fault}"] * bool(fault), ran=names, error=error)))
    return findings
