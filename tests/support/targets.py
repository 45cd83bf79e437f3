"""NVIDIA's and AMD's cards as Triton is told of them, and a way to compile for one without having it."""

import os
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from strata_triton import device as devices
from strata_triton.device import traits
from strata_triton.support import settings
from tests.support.patching import forget_the_card, pass_device_patches_on

_NVIDIAS_TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


class Card(NamedTuple):
    target: GPUTarget
    shared_bytes: int  # the most that one program may have


CARDS = {
    "sm_75": Card(GPUTarget("cuda", 75, 32), 64 << 10),  # RTX 20
    "sm_86": Card(GPUTarget("cuda", 86, 32), 99 << 10),  # RTX 30
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227 << 10),  # H100
    "sm_120": Card(GPUTarget("cuda", 120, 32), 99 << 10),  # RTX 50
    "gfx1100": Card(GPUTarget("hip", "gfx1100", 32), 64 << 10),  # RX 7900
    "gfx1201": Card(GPUTarget("hip", "gfx1201", 32), 64 << 10),  # RX 9070
}


def has_compilers():
    return any(_NVIDIAS_TOOLS.glob("ptxas*"))


def pretend(name):
    """From here on, this process takes the CPU for that card. The family is decided as it would be there."""
    target = CARDS[name].target
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # which compiles faster
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: list(CARDS).index(name),  # Triton keeps a cache for each
            get_current_stream=int,
        )
    )
    settings.current = lambda: replace(settings.read(), interpret=True)  # the Triton backend, on CPU tensors
    pass_device_patches_on()
    devices.is_nvidia = lambda device: target.backend == "cuda"
    traits._capability = lambda device: divmod(target.arch, 10)
    devices.family = traits._cuda_family
    forget_the_card()


def spilled_bytes(binary):
    """Of each thread."""
    if "amdgcn" in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([_NVIDIAS_TOOLS / "cuobjdump", "--dump-resource-usage", file], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
