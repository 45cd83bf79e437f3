"""SPIR-V as a card's native code, through Intel's offline compiler, `ocloc`, or through its driver."""

import hashlib
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml
from elftools.elf.elffile import ELFFile

from strata_triton.support.files import replacing

from . import tools

_TOLERATED_SPILL = 1000
_SIMULATION = {  # of a card that executes nothing
    "NEOReadDebugKeys": "1",
    "UseAubStream": "0",
    "SetCommandStreamReceiver": "5",
    "UseExternalAllocatorForSshAndDsh": "0",
    "NEO_CACHE_PERSISTENT": "0",
    "ZE_ENABLE_ALT_DRIVERS": str(tools.LIBRARIES / "libze_intel_gpu.so.1"),
}


class Native(NamedTuple):
    listing: str
    flags: str
    registers: int
    spilled: int  # bytes per thread
    scratch: int  # the same, with private arrays
    rebuilt: bool = False

    @property
    def instructions(self):
        return self.listing.count("\n")

    @property
    def dpas(self):
        return len(re.findall(r"\bdpas\.", self.listing))


def build(binary, name, flags, card):
    """As Intel's Triton loads a kernel: with no register mode named, one that spills much is built again."""
    native = Native(*_cached(_compile, binary, name, flags, card))
    if "GRF" in flags or native.spilled <= _TOLERATED_SPILL:
        return native
    return Native(*_cached(_compile, binary, name, "-cl-intel-256-GRF-per-thread", card), rebuilt=True)


def spill_in_the_driver(binary, name, flags, card):
    """The bytes that Level Zero spills when it builds the kernel for its simulation of `card`."""
    return _cached(_build_in_the_driver, binary, name, flags, card)


def _cached(function, *request):
    """Cache the result beside the tools, so that new tools start afresh."""
    digest = hashlib.sha256(repr(request).encode() + inspect.getsource(function).encode()).hexdigest()
    path = tools.FOLDER / "reports" / digest
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(function(*request)))
    return json.loads(path.read_text())


def _compile(binary, name, flags, card):
    with tempfile.TemporaryDirectory() as folder:
        file, target = Path(folder, "kernel"), ["-device", card.target, "-options", flags]
        file.write_bytes(binary)
        tools.run(tools.find("ocloc"), "compile", "-q", "-spirv_input", "-file", file, "-o", f"{file}.bin", *target)
        elf = ELFFile(io.BytesIO(file.with_suffix(".bin").read_bytes()))
        file.write_bytes(elf.get_section_by_name(f".text.{name}").data())
        listing = tools.run(tools.find("iga64"), "-d", "-p", card.disassembler, file)
    kernels = yaml.safe_load(elf.get_section_by_name(".ze_info").data())["kernels"]
    (kernel,) = [kernel for kernel in kernels if kernel["name"] == name]
    scratch = sum(buffer["size"] for buffer in kernel.get("per_thread_memory_buffers", []))
    registers, spilled = kernel["execution_env"]["grf_count"], kernel["execution_env"].get("spill_size", 0)
    return re.sub(" +", " ", listing), flags, registers, spilled, scratch


def _build_in_the_driver(binary, name, flags, card):
    product, size = card.simulated
    environment = _SIMULATION | {"ProductFamilyOverride": product, "HardwareInfoOverride": size}
    script = Path(__file__).with_name("level_zero.py")
    return int(
        tools.run(Path(sys.executable).resolve(), "-I", script, name, flags, given=binary, environment=environment)
    )
