"""Compile for sm_90, with no GPU, what two models and every type would launch. Prints what was compiled, and when."""

import json
import sys
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
import triton

import strata_triton as st
from strata_triton.kernels import gpu, tiles
from strata_triton.kernels.gpu.launching import compile_in_parallel
from strata_triton.kernels.parity import selftest, suites
from strata_triton.kernels.parity.check import Verdict
from strata_triton.kernels.parity.hybrids import MixStreams
from strata_triton.kernels.parity.weights import Dense, Experts
from strata_triton.kernels.tuning.choosing import choose_dense
from strata_triton.kernels.tuning.problems import MATVEC, Choice, Product
from strata_triton.runtime.experts.cpu.executor import CpuExecutor
from strata_triton.runtime.runner import Runner
from tests.support import targets
from tests.support.blocks import TYPES, random_tensor
from tests.support.internals import Stepper

CPU = torch.device("cpu")
binaries, asked_for, forms, checked, unchecked = {}, set(), set(), set(), []
_SIZES = {
    "_gemm_kernel": ("ROWS", "GROUPS", "WIDTH", "OUT_STRIDE"),
    "_stacked_kernel": ("A_ROWS", "B_ROWS", "C_ROWS", "GROUPS", "OUT_STRIDE"),
}


def compile_instead(kernel, *arguments, grid, warmup, launch=triton.JITFunction.run, **options):
    if (binary := launch(kernel, *arguments, grid=grid, warmup=True, **options)) is not None:
        binaries[binary.hash] = binary
    return mock.MagicMock()


def compile_one_size(kernel, key, signature, device, constants, options, *rest, build=triton.JITFunction._do_compile):
    """Withhold the binary of a matmul that is slow to compile, if the same one has been built for another size."""
    asked_for.add((kernel.__name__, key))
    if sizes := _SIZES.get(kernel.__name__):
        others = [(at, bool(value) if kernel.arg_names[at[0]] in sizes else value) for at, value in constants.items()]
        if (form := repr([signature, device, others, options])) in forms:
            return None
        forms.add(form)
    return build(kernel, key, signature, device, constants, options, *rest)


def binary_of(variant):
    """Triton does not specialize on a float."""
    return variant._replace(arguments=tuple(float if type(value) is float else value for value in variant.arguments))


def compile_without_checking(checks, device, show, also):
    checked.update(binary_of(variant) for check in checks for variant in check.variants(device))
    unchecked.extend(variant.kernel.__name__ for variant in also if binary_of(variant) not in checked)
    return dict.fromkeys(checks, Verdict(0.0)), compile_in_parallel(also, device, lambda count: None)


def pretend(card):
    targets.pretend(card)
    triton.JITFunction.run = compile_instead
    Runner._checked = lambda runner, logits: logits  # nothing runs, so they hold anything
    CpuExecutor._check = lambda executor, outcome, layer: None
    selftest.run_checks = compile_without_checking


def weights_of(name):
    return random_tensor(name, (64, 256), "cpu", np.random.default_rng(0))[0]._matrices


def with_assembly(names, tokens):
    """Compile a dense layer of each type, and return the kernels that hold inline assembly."""
    binaries.clear()
    for name in names:
        gpu.linear(torch.zeros(tokens, 256), [weights_of(name)], exact=False)
    return [binary.name for binary in binaries.values() if "inline_asm" in binary.asm["ttir"]]


if __name__ == "__main__":
    report = defaultdict(list)
    pretend("sm_90")
    triton.JITFunction._do_compile = compile_one_size
    for file, path in zip(sys.argv[1:], ("auto", "xmx-staged"), strict=True):
        with st.load(file, device="cpu", prefill=100, prompt_path=path, gate_up_max=15) as llm:
            at_load = set(asked_for)
            for length in (1, 2, 8, 9, 16, 17, 33, 48, 100, 101, 116) if path == "auto" else (9, 16, 17):
                llm.logits([0] * length)
            Stepper(llm).prefill([0] * 14, 11)  # a checkpoint cuts the chunk
            report["after load"] += [name for name, _ in asked_for - at_load]
    st.load(
        sys.argv[-1], device="cpu", prefill=100, expert_cache="100KiB", ram="100KiB", cpu_share=0.5, draft=None
    ).close()
    for check in (  # those of exact precision, and of long prompts
        Experts(Product(("Q8_0",), 64, 256), Choice(MATVEC, tiles.Tile(1, 8, 8, 2)), True, 2, 1),
        MixStreams(2, 64, 128, torch.float32),
        Dense(Product(("Q8_0",), 64, 256), choose_dense(weights_of("Q8_0"), 2048, False), False, 64),
    ):
        compile_in_parallel(check.variants(CPU), CPU, lambda count: None)
    for tokens in (64, 96):  # the tallest tile that has no room for a codebook, and the lowest that has
        choice = Choice("xmx", tiles.Tile(tokens, 64, 4, 4, 3))
        compile_in_parallel(Experts(Product(("IQ3_S",) * 2, 64, 512), choice, False, 2, 1).variants(CPU), CPU, int)
    for check in suites.standard([], suites.SMALL, CPU):  # one binary of each kernel that only other families have
        compiled = {binary.name for binary in binaries.values()}
        new = {variant.kernel: variant for variant in check.variants(CPU) if variant.kernel.__name__ not in compiled}
        compile_in_parallel(new.values(), CPU, int)
    report["buffers beside a codebook"] = [
        binary.metadata.shared for binary in binaries.values() if "held[" in binary.asm["ptx"]
    ]
    report["unchecked"] = unchecked
    report["kernels"] = [binary.name for binary in binaries.values()]
    report["assembly on nvidia"] = with_assembly(TYPES, 20)
    pretend("gfx1100")
    report["assembly elsewhere"] = with_assembly(suites.MAIN_TYPES, 1)  # the slow `test_other_cards` takes all
    print(json.dumps(report))
