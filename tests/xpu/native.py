"""Compile SPIR-V on to a card's own code, and read what came of it."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml
from elftools.elf.elffile import ELFFile

from strata_triton.files import replacing

from . import spirv

_TOOLS = Path(sys.prefix).parent / "igc/bin"
_OWN_SOURCE = Path(__file__).read_bytes()
_TOLERATED_SPILL = 1000


class Native(NamedTuple):
    instructions: int
    dpas: int
    registers: int
    spilled: int  # bytes per thread
    scratch: int  # the same, with private arrays
    rebuilt: bool = False


def _run(tool, *arguments, given=b""):
    # The OpenCL runtime's libraries on that path are not the ones that IGC was built with.
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    done = subprocess.run([_TOOLS / tool, *map(str, arguments)], input=given, capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"{tool} ended with {done.returncode}: {done.stderr.decode(errors='replace')[-400:]}")
    return done.stdout.decode()


def build(binary, name, flags, card):
    """As Intel's Triton loads a kernel: with no register mode named, one that spills much is built again."""
    native = _cached(binary, name, flags, card)
    if "GRF" in flags or native.spilled <= _TOLERATED_SPILL:
        return native
    return _cached(binary, name, "-cl-intel-256-GRF-per-thread", card)._replace(rebuilt=True)


def _cached(*request):
    """Beside the tools, so that new tools start afresh."""
    path = _TOOLS.parent / "reports" / hashlib.sha256(repr(request).encode() + _OWN_SOURCE).hexdigest()
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as partial:
            partial.write_text(json.dumps(_translate(*request)))
    return Native(*json.loads(path.read_text()))


def _translate(binary, name, flags, card):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel")
        _run("translate", file, *card.platform, *card.size, flags, given=spirv.for_igc(binary))
        elf = ELFFile(io.BytesIO(file.read_bytes()))
        file.write_bytes(elf.get_section_by_name(f".text.{name}").data())
        listing = _run("iga64", "-d", "-p", card.disassembler, file)
    kernels = yaml.safe_load(elf.get_section_by_name(".ze_info").data())["kernels"]
    (kernel,) = [kernel for kernel in kernels if kernel["name"] == name]
    return Native(
        instructions=listing.count("\n"),
        dpas=len(re.findall(r"\bdpas\.", listing)),
        registers=kernel["execution_env"]["grf_count"],
        spilled=kernel["execution_env"].get("spill_size", 0),
        scratch=sum(buffer["size"] for buffer in kernel.get("per_thread_memory_buffers", [])),
    )
