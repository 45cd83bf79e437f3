"""Go through some models' loads and prompts as on sm_90, compiling nothing. Prints the kernels that a load misses."""

import json
import sys
from unittest import mock

import triton

import strata_triton as st
from strata_triton.kernels.gpu.launching import dry_run
from strata_triton.kernels.parity import selftest
from strata_triton.kernels.parity.check import Verdict
from tests.support import compile_only
from tests.support.compile_only import binary_of, checked  # a load skips the checks that an earlier one has run
from tests.support.internals import Stepper


def missed_by_the_load(file):
    at_load = set()

    def note_without_checking(checks, device, show, also):
        checked.update(binary_of(variant) for check in checks for variant in check.variants(device))
        at_load.update(map(binary_of, also))
        return dict.fromkeys(checks, Verdict(0.0)), {}

    def prompts():
        for length in (1, 2, 8, 9, 17, 33, 100, 160, 161, 176):
            llm.logits([0] * length)
        Stepper(llm).prefill([0] * 14, 11)  # a checkpoint cuts the chunk

    selftest.run_checks = note_without_checking
    with st.load(file, device="cpu", prefill=160) as llm:
        later = set(map(binary_of, dry_run(prompts)))
    assert later
    missed = {"unchecked": at_load - checked, "after load": later - at_load}
    return [f"{variant.kernel.__name__} ({why})" for why, variants in missed.items() for variant in variants]


if __name__ == "__main__":
    compile_only.pretend("sm_90")
    triton.JITFunction.run = lambda *arguments, **options: mock.MagicMock()
    print(json.dumps({file: missed_by_the_load(file) for file in sys.argv[1:]}))
