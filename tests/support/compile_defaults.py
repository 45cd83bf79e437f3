"""Compile the default kernels for a card of `targets.py`, and print a line of JSON for each binary.

Arguments: the card, and "short" or "full". The short form has the kernels with a dot, which alone take much shared
memory, at their largest, and one mat-vec of each kind.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

from strata_triton import device as devices
from strata_triton.kernels.formats.layouts import SUPPORTED
from strata_triton.kernels.gpu.launching import default_options
from strata_triton.kernels.parity import recurrent, suites
from strata_triton.kernels.parity.attention import Attend, ChooseBlocks
from strata_triton.kernels.tuning.candidates import default_path
from strata_triton.kernels.tuning.problems import PROMPTS
from tests.support import launches, targets

CPU, SHAPES = torch.device("cpu"), suites.FLASH_NEXT


def short_form():
    heads, _, size = SHAPES.heads
    return [
        Attend(*SHAPES.heads, torch.float16, False, False, 3 * heads * size),
        Attend(*SHAPES.heads, torch.float16, True, True),
        Attend(32, 4, 128, torch.float16, False, False),
        Attend(32, 4, 128, torch.float16, True, False),
        Attend(20, 1, 576, torch.float16, False, False, latent=512),
        ChooseBlocks(4, 128, torch.float16, 4, SHAPES.blocks, False),
        recurrent.Delta(*SHAPES.delta, 4, False, False, False),
        *on_the_default_path(suites.expert_checks("IQ3_XXS", SHAPES, CPU)),
        # Its one shift for a whole group has a form of its own, since ptxas crashes on the common one.
        *(check for check in suites.expert_checks("IQ1_S", SHAPES, CPU, False) if check.path is None),
        *on_the_default_path(suites.dense_checks("Q6_K", 10240, SHAPES.width, CPU)),
    ]


def on_the_default_path(checks):
    return [check for check in checks if check.path in (None, default_path(devices.family(CPU)))]


def full_form(folder):
    """All that the benchmark models launch in both precisions, and every type in every role."""
    checks, loads = [], [bucket.typical for bucket in PROMPTS]
    for file in launches.model_files(folder, with_demo=True):
        for precision in ("fast", "exact"):
            for options in ({}, launches.CACHED):
                checks += launches.launches(file, precision=precision, **options)[0]
    checks += suites.expert_checks("IQ3_XXS", SHAPES, CPU, loads=loads)  # on the paths that a switch chooses too
    for name in SUPPORTED:
        checks += on_the_default_path(suites.dense_checks(name, 10240, SHAPES.width, CPU))
        for gated in (True, False):
            checks += on_the_default_path(suites.expert_checks(name, SHAPES, CPU, gated))
    return checks


def describe(checks):
    subjects = {variant: str(check) for check in dict.fromkeys(checks) for variant in check.variants(CPU)}
    for variant, subject in subjects.items():
        binary = variant.binary(default_options(variant.kernel, CPU))
        yield {
            "kernel": binary.name,
            "check": subject,
            "shared": binary.metadata.shared,
            "spilled": targets.spilled_bytes(binary),
            "assembly": "inline_asm" in binary.asm["ttir"],
            "loads_single_halves": "ld.global.b16" in binary.asm.get("ptx", ""),
            "float32_dot": "xf32> * tensor" in binary.asm["ttir"],
        }


if __name__ == "__main__":
    card, form = sys.argv[1:]
    targets.pretend(card)
    with tempfile.TemporaryDirectory() as folder:
        for facts in describe(short_form() if form == "short" else full_form(Path(folder))):
            print(json.dumps(facts), flush=True)
