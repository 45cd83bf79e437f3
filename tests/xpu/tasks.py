"""What each form of the check covers, for the card that the process pretends to have."""

from dataclasses import replace

import torch

from strata_triton.kernels.parity import suites
from strata_triton.kernels.parity.activations import Choose
from strata_triton.kernels.parity.attention import Attend
from strata_triton.kernels.parity.placement import Fetch
from strata_triton.kernels.parity.weights import Dequantize
from strata_triton.kernels.parity.write_back import WriteBack
from strata_triton.kernels.tuning.candidates import candidates, exact_tile
from strata_triton.kernels.tuning.problems import BUCKETS, DECODE_STEPS, MATVEC, PROMPTS, Choice, Problem
from strata_triton.support.settings import PATHS
from tests.support.launches import CACHED, launches

from .judge import CPU, Task

_SHAPES = suites.FLASH_NEXT
_DOWN_TYPES = ("IQ4_NL", "Q2_0", "Q5_0")
# The CPU's OpenCL runtime is slow on a wide head, a fused GEMM and a gated mat-vec. The short form builds all of them
# for the card, and runs only these.
_SHORT_HEAD, _SHORT_TYPES = 64, ("IQ2_S", "IQ4_NL")


def kernels_of(check):
    return {variant.kernel.__name__ for variant in check.variants(CPU)}


def of_type(name, short):
    """The short form takes the role that the type has in real files, and the tallest tiles."""
    loads = [bucket.typical for bucket in PROMPTS[-1 if short else 0 :]]
    tasks = [Task(Dequantize(name, _SHAPES.width), runs=True)]
    if not short:
        tasks += [Task(check(name, _SHAPES.width), runs=True) for check in (Fetch, WriteBack)]
    for gated in (True, False):
        usual = gated != (name in _DOWN_TYPES)
        for check in suites.expert_checks(name, _SHAPES, CPU, gated, loads) if usual or not short else ():
            fused = check.path == "xmx" and name in (_SHORT_TYPES if short else suites.MAIN_TYPES) and usual
            matvec = check.path is None and not (short and gated and name not in _SHORT_TYPES)
            if not (short and check.path == "xmx-staged"):  # it shares its decoding kernel with onemkl
                tasks.append(Task(check, runs=fused or matvec))
    if not short:
        for gated in (True, False):
            decode_check = suites.expert_checks(name, _SHAPES, CPU, gated)[0]
            choice = Choice(MATVEC, exact_tile(CPU, Problem(decode_check.product, DECODE_STEPS), MATVEC))
            tasks.append(Task(replace(decode_check, choice=choice, exact=True), runs=False))
        for rows, exact in [(128, False), (5120, False), (5120, True)]:
            tasks += [Task(check, runs=False) for check in suites.dense_checks(name, rows, _SHAPES.width, CPU, exact)]
    return tasks


def of_candidates(name, family):
    tasks = []
    for gated in (True, False):
        sample = suites.expert_checks(name, _SHAPES, CPU, gated)[0]
        choices = {choice: None for bucket in BUCKETS for choice in candidates(family, Problem(sample.product, bucket))}
        tasks += [Task(replace(sample, choice=choice), runs=False, default=False) for choice in choices]
    return tasks


def of_the_engine(files, short, done):
    """Also returns the names of the kernels that the engine launches. The short form adds to `done` what it lacks."""
    checks, launched = {}, set()
    for file in files:
        # The paths' kernels are the same in every model, and the short form takes each kernel once.
        paths = PATHS[::-1] if file == files[0] or not short else ["auto"]
        for precision in ("fast",) if short else ("fast", "exact"):
            for options in [*({"prompt_path": path} for path in paths), CACHED]:
                recorded, variants = launches(file, precision=precision, **options)
                checks |= dict.fromkeys(recorded)
                launched |= {variant.kernel.__name__ for variant in variants}
    if not short:
        wider = [check for dtype in (torch.float16, torch.float32) for check in suites.other_checks(_SHAPES, dtype)]
        return [Task(check, runs=True) for check in dict.fromkeys([*checks, *wider])], launched
    tasks, covered = [], set()
    for check in [*(task.check for task in done if task.runs), *checks]:
        names = kernels_of(check)
        has_no_shared_expert = isinstance(check, Choose) and not check.inner  # its kernel then gets None
        if isinstance(check, Attend) and (check.relative or check.latent):  # these take other code in the same kernels
            names = {f"{name} with a {'latent' if check.latent else 'bias'}" for name in names}
        if check in checks and (has_no_shared_expert or not names <= covered):
            tasks.append(Task(check, runs=not isinstance(check, Attend)))
            if isinstance(check, Attend) and not (check.relative or check.latent):
                tasks.append(Task(replace(check, size=_SHORT_HEAD), runs=True))
        covered |= names
    return tasks, launched
