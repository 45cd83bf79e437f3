"""Time one Flash-Next expert layer, ours and ggml's, in the same way (see `ggml_ffn.cpp`)."""

import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from strata_triton import device as devices
from strata_triton.kernels import QuantTensor, expert_ffn
from strata_triton.kernels.formats.samples import random_weights
from strata_triton.kernels.matrices import DECODE_ROWS
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tuning.choosing import choose
from strata_triton.kernels.tuning.workload import draw_routes
from strata_triton.support.ggml_types import BY_NAME

EXPERTS, WIDTH, HIDDEN, USED = 512, 2560, 640, 10
PAIRS = [
    *["IQ3_XXS/IQ4_NL", "IQ2_S/Q2_0", "IQ2_XXS/Q2_0", "IQ2_XS/Q2_0"],
    *["IQ1_M/Q2_0", "IQ3_S/IQ4_NL", "IQ4_XS/IQ4_NL", "Q4_K/Q5_1"],
]
_DISTINCT = 8  # random experts; the others repeat their bytes, each in memory of its own
_REPEATS = 25


class Layer:
    def __init__(self, pair: str, device: torch.device) -> None:
        self._device, self._rng = device, np.random.default_rng(0)
        first, second = pair.split("/")
        shapes = [(first, HIDDEN, WIDTH), (first, HIDDEN, WIDTH), (second, WIDTH, HIDDEN)]
        self._tensors = [self._experts(*shape) for shape in shapes]

    def _experts(self, name: str, rows: int, columns: int) -> QuantTensor:
        raw = np.tile(random_weights(name, (_DISTINCT, rows, columns), self._rng), (EXPERTS // _DISTINCT, 1, 1))
        return QuantTensor.from_bytes(raw, BY_NAME[name].number, (EXPERTS, rows, columns), self._device)

    def microseconds(self, tokens: int, path: str = "auto", skew: float = 0) -> float:
        """The median per layer, by the host's clock, with the sort and the weighted sum."""
        rng, device = np.random.default_rng(tokens), self._device
        layers = 24 if tokens <= 16 else 2  # enough different routes to overflow the L2 cache
        routes = [draw_routes(tokens, EXPERTS, USED, skew, rng).to(device) for _ in range(layers)]
        x, shares = torch.randn(tokens, WIDTH, device=device), torch.rand(tokens, USED, device=device)

        results: list[torch.Tensor] = []

        def step(breaks: devices.GraphBreaks) -> None:
            for ids in routes:
                results[:] = [expert_ffn(x, *self._tensors, ids, shares, path)]

        def trial(run: devices.Work) -> bool:
            for result in results:
                result.fill_(torch.nan)
            run()
            return torch.equal(results[-1], expert_ffn(x, *self._tensors, routes[-1], shares, path))

        graph = devices.PiecewiseGraph(step, device, "the layer")
        if not self._waits_for_the_host(tokens, path):
            graph.capture(trial)
        times = []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            graph.run()
            devices.synchronize(device)
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1e6 / layers

    def _waits_for_the_host(self, tokens: int, path: str) -> bool:
        """The library path does, so it cannot be a graph."""
        gate, up, down = (tensor._matrices for tensor in self._tensors)
        load = None if tokens <= DECODE_ROWS and path == "auto" else tokens * USED / EXPERTS
        rules = PathRules.given(None if path == "auto" else path)
        return any(choose(parts, load, False, rules).path == "onemkl" for parts in ((gate, up), (down,)))


def peer_microseconds(lib: Path, pair: str, lengths: list[int]) -> dict[int, float]:
    borrowed = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/lib")]  # torch's CUDA libraries
    search = os.pathsep.join(map(str, [lib, *borrowed, os.environ.get("LD_LIBRARY_PATH", lib)]))
    command = [str(lib / "ggml_ffn"), pair, *map(str, lengths)]
    done = subprocess.run(command, env=os.environ | {"LD_LIBRARY_PATH": search}, capture_output=True, text=True)
    if done.returncode or done.stdout.startswith("CPU"):
        sys.exit(f"{command[0]} did not run on the GPU: {(done.stdout + done.stderr)[-500:]}")
    return {int(tokens): float(time) for tokens, time in re.findall(r"T=(\d+) median ([\d.]+) us", done.stdout)}


def floor_microseconds(pair: str, tokens: int, terabytes: float, teraflops: float) -> float:
    """Reading each routed expert once, or the arithmetic alone, whichever takes longer."""
    first, second = (BY_NAME[name].size_of([HIDDEN * WIDTH]) for name in pair.split("/"))
    routed = EXPERTS * (1 - (1 - USED / EXPERTS) ** tokens)
    return max(routed * (2 * first + second) / terabytes, 6 * tokens * USED * HIDDEN * WIDTH / teraflops) / 1e6
