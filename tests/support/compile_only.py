"""Compile for sm_90, with no GPU, what a model and every type would launch. Prints the kernels' names."""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import strata_triton as st
from strata_triton import settings
from strata_triton.kernels import gpu
from strata_triton.runtime.engine import Engine
from tests.support.blocks import TYPES, random_tensor


class NoDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead(kernel, *arguments, grid, warmup, launch=triton.JITFunction.run, **options):
    print(launch(kernel, *arguments, grid=grid, warmup=True, **options).name)


if __name__ == "__main__":
    triton.runtime.driver.set_active(NoDriver())
    triton.JITFunction.run = compile_instead
    settings.current = lambda: settings.Settings(interpret=True)
    Engine._checked = lambda engine, logits: logits  # nothing runs, so they hold anything
    for name, module in list(sys.modules.items()):
        if name.startswith(gpu.__name__) and hasattr(module, "interpreted"):
            module.interpreted = lambda device: False

    with st.load(sys.argv[1], device="cpu", prefill=20) as llm:
        llm.logits([0] * 21)
    for name in TYPES:
        tensor, _ = random_tensor(name, (64, 256), "cpu", np.random.default_rng(0))
        for tokens in (1, 20):
            gpu.linear(torch.zeros(tokens, 256), [tensor._matrices], exact=False)
