"""The usual faults of a machine with a GPU, and the advice that each gets."""

import contextlib
import mmap
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import backend
from strata_triton.kernels.gpu.launching import launch_failure
from strata_triton.modelfile import shards
from strata_triton.support import host, installation, pci
from tests.support.command import run_command


def refusal(monkeypatch, build, name="xpu:0"):
    monkeypatch.setattr(devices, "torch_build", lambda: build)
    with pytest.raises(st.StrataError) as caught:
        devices.resolve(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("build", ["CPU", "CUDA"])
def test_another_build_of_torch_on_an_arc_machine(build, machine, xpu, monkeypatch, caplog):
    xpu()
    machine.plug_in(0x4680)
    machine.plug_in(0xE20B)
    message = refusal(monkeypatch, build)
    assert f"is a {build} build, which cannot use the Intel GPU 8086:e20b" in message and "whl/xpu" in message
    assert devices.resolve("auto").type == "cpu"
    assert "running on the CPU" in caplog.text and "whl/xpu" in caplog.text


@pytest.mark.parametrize(
    ("vendor", "device_id", "named", "index"),
    [
        (0x10DE, 0x1E84, "NVIDIA GPU 10de:1e84", "whl/cu130"),  # RTX 2070 Super
        (0x10DE, 0x2B85, "NVIDIA GPU 10de:2b85", "whl/cu130"),  # RTX 5090
        (0x1002, 0x744C, "AMD GPU 1002:744c", "whl/rocm"),  # RX 7900 XTX
        (0x1002, 0x7550, "AMD GPU 1002:7550", "whl/rocm"),  # RX 9070 XT
    ],
)
def test_a_cpu_build_of_torch_beside_another_vendors_card(
    vendor, device_id, named, index, machine, xpu, monkeypatch, caplog
):
    xpu()
    machine.plug_in(0x164E, vendor=0x1002)  # a Ryzen's own graphics
    machine.plug_in(device_id, vendor=vendor)
    message = refusal(monkeypatch, "CPU", "cuda:0")
    assert devices.resolve("auto").type == "cpu" and "running on the CPU" in caplog.text
    for text in (message, caplog.text):
        assert f"is a CPU build, which cannot use the {named}" in text and index in text


def test_why_the_right_build_sees_no_nvidia_or_amd_card(machine, xpu, monkeypatch):
    xpu()
    machine.plug_in(0x744C, vendor=0x1002)
    assert "is a CUDA build, which cannot use the AMD GPU" in refusal(monkeypatch, "CUDA", "cuda")
    machine.plug_in(0x2684, vendor=0x10DE)
    assert "update NVIDIA's driver" in refusal(monkeypatch, "CUDA", "cuda")
    assert "update AMD's driver" in refusal(monkeypatch, "ROCm", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES=3 may hide" in refusal(monkeypatch, "CUDA", "cuda")


def test_no_warning_without_a_card_that_could_be_used(machine, xpu, caplog):
    xpu()
    machine.plug_in(0x4680)
    machine.plug_in(0x1B80, vendor=0x10DE)  # a GTX 1080
    machine.plug_in(0x164E, vendor=0x1002)
    machine.plug_in(0x2000, vendor=0x1A03)  # a server's console
    machine.plug_in(0xE2F7, kind=0x040300)  # a B580's sound device
    assert (devices.resolve("auto").type, caplog.text) == ("cpu", "")


def test_why_an_xpu_build_sees_no_card(machine, xpu, monkeypatch):
    xpu()
    assert "the system shows no Intel GPU" in refusal(monkeypatch, "XPU")
    node = machine.plug_in(0x56A0)
    machine.libraries.clear()
    assert "Level Zero is not installed" in refusal(monkeypatch, "XPU")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    assert "ZE_AFFINITY_MASK=3 may hide" in refusal(monkeypatch, "XPU")
    monkeypatch.setattr(os, "access", lambda path, mode: path != node)
    assert f"no permission on the render node {node}: join its group" in refusal(monkeypatch, "XPU")
    node.unlink()
    assert "--device /dev/dri" in refusal(monkeypatch, "XPU")


def test_a_card_that_no_kernel_driver_has_taken(machine, xpu, monkeypatch):
    xpu()
    machine.plug_in(0xE20B, driver=False)
    assert "update Linux" in refusal(monkeypatch, "XPU")


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (lambda machine: machine.packages.update(triton="3.9.0"), "over triton-xpu.*pip uninstall triton triton-xpu"),
        (lambda machine: machine.packages.pop("triton-xpu"), "Intel's Triton is missing.*whl/xpu"),
        (lambda machine: machine.programs.remove("g++"), r"no C\+\+ compiler.*install"),
        (lambda machine: machine.programs.remove("ocloc"), "ocloc is missing.*matrix unit: install intel-ocloc"),
        (lambda machine: machine.libraries.remove("igc"), "GPU compiler are missing: install libigc2"),
        (lambda machine: machine.header.unlink(), "Level Zero headers are missing: (install libze-dev|unpack)"),
    ],
)
def test_a_kernel_that_does_not_start_names_the_fault_of_the_toolchain(damage, advice, machine):
    assert installation.toolchain_faults() == []
    damage(machine)
    assert len(installation.toolchain_faults()) == 1
    with pytest.raises(st.StrataError, match=f"RuntimeError: 0 active drivers.*{advice}"):
        raise launch_failure(len, torch.device("xpu:0"), RuntimeError("0 active drivers"))


def test_headers_and_compilers_named_by_the_environment_count(machine, monkeypatch):
    monkeypatch.setattr(installation, "_SYSTEM_HEADERS", [])
    monkeypatch.setattr(installation, "_triton_folder", lambda: machine.header.parent)
    monkeypatch.setenv("CXX", "g++-14")
    assert [fault.cause[:12] for fault in installation.toolchain_faults()] == ["CXX names g+", "the Level Ze"]
    monkeypatch.setenv("ZE_PATH", str(machine.header.parents[2]))
    machine.programs = {"g++-14", "ocloc"}
    assert installation.toolchain_faults() == []


def test_a_triton_that_does_not_import_is_never_answered_with_the_plain_one_on_xpu(machine, monkeypatch):
    machine.packages["triton"] = "3.9.0"
    monkeypatch.setitem(sys.modules, "strata_triton.kernels.gpu", None)
    monkeypatch.delattr(st.kernels, "gpu")
    with pytest.raises(st.StrataError, match=r"Triton cannot be imported.*installed over triton-xpu"):
        backend.kernels_for(torch.device("xpu:0"))
    for build, windows, advice in [
        ("CUDA", False, "pip install triton$"),
        ("CUDA", True, "pip install triton-windows"),
        ("ROCm", False, "ROCm build"),
    ]:
        monkeypatch.setattr(devices, "torch_build", lambda build=build: build)
        monkeypatch.setattr(installation, "_on_windows", lambda windows=windows: windows)
        with pytest.raises(st.StrataError, match=advice):
            backend.kernels_for(torch.device("cuda:0"))


@pytest.mark.skipif(torch.xpu.is_available(), reason="there is an XPU")
def test_the_command_gives_the_advice_in_one_line(tiny):
    done = run_command("generate", tiny.gguf, "hi", "--device", "xpu:0")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert str(devices.why_none("xpu")[0]) in done.stderr


def test_windows_finds_its_cards_in_the_registry_and_gets_its_own_remedies(monkeypatch):
    cards = {
        "0000": r"PCI\VEN_8086&DEV_A780",
        "0001": r"pci\ven_10de&dev_2684",
        "0003": r"PCI\VEN_8086&DEV_E20B&REV_00",
    }

    def open_key(root, name):
        if name[-4:] not in cards:
            raise FileNotFoundError(name)
        return contextlib.nullcontext(cards[name[-4:]])

    registry = SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key, QueryValueEx=lambda key, name: (key, 1))
    monkeypatch.setitem(sys.modules, "winreg", registry)
    for module in (pci, installation):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32", prefix=sys.prefix))
    monkeypatch.setattr(installation.shutil, "which", lambda name: None)
    assert list(map(str, pci.gpus(pci.INTEL, pci.NVIDIA))) == ["10de:2684", "8086:e20b", "8086:a780"]
    assert "Visual Studio" in installation.advice(installation.toolchain_faults())


def test_it_runs_without_the_calls_that_windows_lacks(tiny, monkeypatch):
    expected = st.generate(tiny.gguf, "the fox", temperature=0, max_tokens=4).tokens
    unix_only = (
        "sched_",
        "posix_",
        "pread",
        "pwrite",
        "getuid",
        "geteuid",
        "fork",
        "sysconf",
        "MADV_",
        "MAP_",
        "PROT_",
    )
    for module in (os, mmap):
        for name in [name for name in vars(module) if name.startswith(unix_only)]:
            monkeypatch.delattr(module, name)
    for module in (shards, host):  # a GPU's load releases pages and places its threads on Linux alone
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32", maxsize=sys.maxsize))
    for name in ("fcntl", "resource", "grp", "pwd"):
        monkeypatch.setitem(sys.modules, name, None)
    assert st.generate(tiny.gguf, "the fox", temperature=0, max_tokens=4).tokens == expected
