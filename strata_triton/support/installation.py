"""The usual reasons why a GPU cannot be used, each with its remedy. Nothing here imports torch or Triton."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from . import ipex, pci

_TORCH_FROM = "pip install torch --index-url https://download.pytorch.org/whl/"
_INSTALL_TORCH = _TORCH_FROM + "xpu"
_BUILDS = {pci.INTEL: ("XPU", "xpu"), pci.NVIDIA: ("CUDA", "cu130"), pci.AMD: ("ROCm", "rocm7.2")}  # with their indexes
_INTEL_TRITONS = ("triton-xpu", "pytorch-triton-xpu")
_OTHER_TRITONS = ("triton", "triton-windows", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")
_PACKAGES = ("torch", *_INTEL_TRITONS, *_OTHER_TRITONS, ipex.DISTRIBUTION, "intel-sycl-rt", "numba", "numpy", "gguf")
_SYSTEM_HEADERS = (Path("/usr/include"), Path("/usr/local/include"))
XPU_FILTERS = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")
CUDA_FILTERS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
DEVICE_FILTERS = XPU_FILTERS + CUDA_FILTERS


class Fault(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"


def advice(faults: Iterable[Fault]) -> str:
    return "; ".join(map(str, faults))


def versions() -> dict[str, str]:
    """Return the versions of the installed packages that matter."""
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _on_windows() -> bool:
    return sys.platform == "win32"


def _remedy(linux: str, windows: str) -> str:
    return windows if _on_windows() else linux


def _wrong_build(vendor: int, torch_version: str, torch_build: str) -> list[Fault]:
    (build, index), gpus = _BUILDS[vendor], pci.gpus(vendor)
    if torch_build == build:
        return []
    card = f", which cannot use the {pci.VENDORS[vendor]} GPU {gpus[0]}" if gpus else ""
    remedy = f"install the {build} build of torch (pip uninstall torch triton, then {_TORCH_FROM}{index})"
    if vendor == pci.AMD and _on_windows():
        remedy = "install AMD's own ROCm build of torch for Windows, and triton-windows"
    return [Fault(f"torch {torch_version} is a {torch_build} build{card}", remedy)]


def why_no_cuda(torch_version: str, torch_build: str) -> list[Fault]:
    """Explain why torch finds no "cuda" device, which is its name for AMD's cards too."""
    cards = [gpu for gpu in pci.gpus(pci.NVIDIA, pci.AMD) if gpu.is_card]
    present = [gpu.vendor for gpu in cards] or [pci.AMD if torch_build == "ROCm" else pci.NVIDIA]
    vendor = next((candidate for candidate in present if _BUILDS[candidate][0] == torch_build), present[0])
    if faults := _wrong_build(vendor, torch_version, torch_build) or _hiding(CUDA_FILTERS):
        return faults
    name = pci.VENDORS[vendor]
    return [Fault(f"torch {torch_version} finds no {name} GPU", f"install or update {name}'s driver")]


def _hiding(variables: Iterable[str]) -> list[Fault]:
    filters = [f"{name}={os.environ[name]}" for name in variables if name in os.environ]
    return [Fault(f"{' and '.join(filters)} may hide the card", "unset it")] if filters else []


def why_no_xpu(torch_version: str, torch_build: str) -> list[Fault]:
    """Explain why torch finds no XPU. `torch_build` is XPU, CUDA, ROCm or CPU."""
    gpus, faults = pci.gpus(pci.INTEL), _wrong_build(pci.INTEL, torch_version, torch_build)
    if gpus:
        faults += _access_faults(gpus[0])
    if faults := faults or _hiding(XPU_FILTERS):
        return faults
    runtime = _remedy("its compute runtime (on Ubuntu, libze1 and libze-intel-gpu1)", "its graphics driver")
    if not gpus:
        return [Fault("the system shows no Intel GPU", f"if it has one, pass it through and install {runtime}")]
    state = "does not accept" if ctypes.util.find_library("ze_loader") else "is not installed for"
    return [Fault(f"Level Zero {state} the Intel GPU {gpus[0]}", f"install or update {runtime}")]


def _access_faults(gpu: pci.Gpu) -> Iterator[Fault]:
    if gpu.render_nodes == ():
        yield Fault(
            f"no kernel driver has taken the GPU {gpu}", "update Linux (Battlemage needs 6.12) and its firmware"
        )
    for node in gpu.render_nodes or ():
        if not node.exists():
            yield Fault(f"the render node {node} is missing", "start the container with --device /dev/dri")
        elif not os.access(node, os.R_OK | os.W_OK):
            remedy = "join its group (sudo usermod -aG render $USER) and log in again"
            yield Fault(f"you have no permission on the render node {node}", remedy)


def toolchain_faults() -> list[Fault]:
    """What Intel's Triton lacks to build its kernels and their launchers, which it does at its first start."""
    faults = [*_triton_faults(), *_gpu_compiler_faults()]
    if cxx_compiler() is None:
        named = f"CXX names {os.environ['CXX']}, but " if os.environ.get("CXX") else ""
        windows = "install Visual Studio's C++ build tools, and use their x64 Native Tools prompt"
        faults.append(Fault(f"{named}no C++ compiler was found", _remedy("install g++, or set CXX", windows)))
    if not any((folder / "level_zero/ze_api.h").is_file() for folder in _header_folders()):
        windows = "unpack the Level Zero SDK, and set ZE_PATH and LEVEL_ZERO_V1_SDK_PATH to its folder"
        linux = "install libze-dev (on Fedora, oneapi-level-zero-devel)"
        faults.append(Fault("the Level Zero headers are missing", _remedy(linux, windows)))
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        faults.append(Fault("Python's headers are missing", _remedy("install python3-dev", "reinstall Python")))
    return faults


def _gpu_compiler_faults() -> Iterator[Fault]:
    """Windows' graphics driver has all of this. Linux's packages of the driver need not depend on it."""
    if _on_windows():
        return
    if not all(map(ctypes.util.find_library, ("igc", "igdfcl"))):
        yield Fault("the libraries of Intel's GPU compiler are missing", "install libigc2 and libigdfcl2")
    if not shutil.which("ocloc"):
        yield Fault("ocloc is missing, through which torch and Triton find the matrix unit", "install intel-ocloc")


def unused_matrix_unit(card: str) -> Fault:
    """Return the fault of a card that has `dpas`, where Triton's target lacks it."""
    remedy = _remedy("install or update intel-ocloc, libigc2 and libigdfcl2", "update the graphics driver")
    if "TRITON_INTEL_DEVICE_EXTENSIONS" in os.environ:
        remedy = "unset TRITON_INTEL_DEVICE_EXTENSIONS"
    return Fault(f"Triton does not see the matrix unit (dpas) of {card}, so prompts are far slower or fail", remedy)


def how_to_get_triton(torch_build: str) -> str:
    """Advise on Triton for a card that torch calls "cuda". On Linux, a ROCm build of torch brings its own."""
    if torch_build == "ROCm" and not _on_windows():
        return "reinstall the ROCm build of torch"
    return "run: pip install " + _remedy("triton", "triton-windows")


def _triton_faults() -> Iterator[Fault]:
    installed = versions()
    intel, other = ([name for name in names if name in installed] for names in (_INTEL_TRITONS, _OTHER_TRITONS))
    remedy = f"pip uninstall {' '.join(other + intel)}, then " * bool(other + intel) + _INSTALL_TORCH
    if intel and other:
        yield Fault(f"{other[0]} is installed over {intel[0]}, whose folder it shares", remedy)
    elif other:
        yield Fault(f"{other[0]} has no Intel backend, which comes with the XPU build of torch", remedy)
    elif _triton_folder() is None:  # uninstalling the plain one takes the shared files with it
        yield Fault("Intel's Triton is missing, in whole or in part", remedy)


def _triton_folder() -> Path | None:
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


def cxx_compiler() -> str | None:
    """Find the C++ compiler that Intel's Triton would call."""
    usual = ("icpx", "cl", "clang-cl") if _on_windows() else ("icpx", "clang++", "g++")
    return next(filter(None, map(shutil.which, [os.environ["CXX"]] if os.environ.get("CXX") else usual)), None)


def _header_folders() -> Iterator[Path]:
    yield from _SYSTEM_HEADERS
    roots = [os.environ.get(name) for name in ("LEVEL_ZERO_V1_SDK_PATH", "ZE_PATH")]
    triton = _triton_folder()
    for root in filter(None, [*roots, sys.prefix, triton and triton / "backends/intel"]):
        yield Path(root, "include")
    for name in ("CPATH", "CPLUS_INCLUDE_PATH", "INCLUDE"):
        yield from map(Path, filter(None, os.environ.get(name, "").split(os.pathsep)))


def ipex_faults() -> list[Fault]:
    cause = ipex.mismatch()
    return [Fault(f"{cause}, so it is not used", f"pip uninstall {ipex.DISTRIBUTION}")] if cause else []
