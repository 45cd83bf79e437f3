import json
import os
import sys
from unittest import mock

import pytest
import torch

from strata_triton import device as devices
from strata_triton.kernels.gpu import matmul, norm
from strata_triton.kernels.parity import examination, suites
from strata_triton.kernels.parity.activations import Norm
from tests.support.command import run_command
from tests.support.graphs import capture_on
from tests.support.layer import PATHS
from tests.support.xpu import A770, B580, pretend_target


@pytest.fixture
def one_type(monkeypatch):
    for name in ("MAIN_TYPES", "SUPPORTED"):
        monkeypatch.setattr(examination, name, ["IQ4_NL"])


def test_it_checks_every_operation_and_times_the_three_paths(call, triton_device, one_type):
    code, out, _ = call("doctor", "--device", triton_device, "--json")
    report = json.loads(out)
    assert (code, report["ok"], report["device"]) == (0, True, str(triton_device))
    assert all(check["fault"] is None and check["error"] < 2e-3 for check in report["checks"])
    assert {check["path"] for check in report["checks"]} == {None, *PATHS}
    assert set(map(type, suites.standard(["Q4_0"], suites.SMALL, triton_device))) == set(suites.CHECK_OF.values())
    assert [list(times) for times in report["microseconds"].values()] == [PATHS] * 2
    assert all(time > 0 for times in report["microseconds"].values() for time in times.values())
    assert report["graph"] == (None if triton_device.type == "cpu" else "works")


def test_a_wrong_path_is_named_and_not_timed(call, triton_device, monkeypatch):
    checks = [Norm(32), *suites.expert_checks("Q4_0", suites.SMALL, triton_device, gated=False)]
    monkeypatch.setattr(examination, "standard", lambda *_: checks)
    monkeypatch.setitem(matmul._GEMMS, "xmx", lambda *_: None)
    code, out, _ = call("doctor", "--device", triton_device)
    assert code == 1 and "1 of 5 checks failed; the first, down Q4_0 256x32 (xmx), differs from its reference" in out
    assert "xmx failed, xmx-staged " in out.split("```")[1]


def test_on_the_cpu_it_makes_text_and_ends_with_the_block(call, tiny, monkeypatch):
    monkeypatch.setenv("STRATA_PF_XMX", "1")
    monkeypatch.setenv("STRATA_API_KEY", "private")
    code, out, _ = call("doctor", tiny.gguf, "--device", "cpu")
    block = out.split("```text\n")[1]
    assert code == 0 and "were not checked" in out and block.endswith("\n```\n")
    assert "torch 2." in block and "\nreply " in block and str(tiny.gguf.parent) not in block
    assert "STRATA_PF_XMX=1" in block and "private" not in out


@pytest.mark.parametrize("arguments", [[], ["--device", "xpu:0"]])
def test_all_the_faults_of_an_arc_machine_come_at_once(arguments, call, machine, xpu, monkeypatch):
    xpu()
    node = machine.plug_in(0xE20B)
    machine.packages |= {"triton": "3.9.0", "intel-extension-for-pytorch": "2.1.40+xpu"}
    machine.programs.clear()
    machine.header.unlink()
    monkeypatch.setattr(devices, "torch_build", lambda: "CUDA")
    monkeypatch.setattr(os, "access", lambda path, mode: path != node)
    code, out, _ = call("doctor", *arguments)
    assert (code, out.count("Remedy:")) == (1, 7) and "Not ready" in out
    for cause in (
        "CUDA build",
        "no permission",
        "over triton-xpu",
        "ocloc is missing",
        "C++ compiler",
        "Level Zero headers",
        "IPEX 2.1",
    ):
        assert all(cause in part for part in out.split("```text"))


@pytest.mark.parametrize(("arguments", "code"), [([], 1), (["--device", "cuda"], 1), (["--device", "cpu"], 0)])
def test_it_names_an_nvidia_card_that_torch_cannot_use(arguments, code, call, machine, xpu, monkeypatch):
    xpu()
    machine.plug_in(0x2684, vendor=0x10DE)
    monkeypatch.setattr(devices, "torch_build", lambda: "CPU")
    found, out, _ = call("doctor", *arguments)
    assert (found, out.count("Remedy:")) == (code, 1) and "NVIDIA GPU 10de:2684" in out and "whl/cu130" in out


def test_it_names_a_matrix_unit_that_triton_does_not_see(call, machine, xpu, monkeypatch):
    xpu(B580)
    machine.programs.remove("ocloc")
    pretend_target(monkeypatch, sees_dpas=False)
    monkeypatch.setattr(examination, "check_kernels", lambda *_: [])
    monkeypatch.setattr(examination, "graph_fault", lambda device: "")
    monkeypatch.setattr(examination, "time_paths", lambda *_: {})
    code, out, _ = call("doctor")
    assert code == 1 and "Fault: ocloc is missing" in out and "Fault: Triton does not see the matrix unit" in out


def test_it_lists_each_card(call, machine, xpu):
    xpu(A770, B580)
    code, out, _ = call("doctor", "--device", "cpu", "--json")
    report = json.loads(out)
    assert (code, report["faults"]) == (0, [])
    assert [(gpu["device"], gpu["family"]) for gpu in report["gpus"]] == [
        ("xpu:0", "alchemist"),
        ("xpu:1", "battlemage"),
    ]
    code, out, _ = call("doctor", "--device", "xpu:2")
    assert code == 1 and "Remedy: choose from xpu:0 to xpu:1" in out


@pytest.mark.parametrize(("replays", "fault"), [(True, ""), (False, "a replayed graph differs from an eager run")])
def test_its_trial_of_a_graph(replays, fault, xpu, triton_device, monkeypatch):
    state = xpu(B580)
    if triton_device.type != "cpu":
        pytest.skip("the stand-in has taken the card's place")
    capture_on(torch.device("xpu:0"), monkeypatch, lambda work: setattr(state, "on_replay", work if replays else list))
    assert examination.graph_fault(triton_device) == fault


@pytest.mark.parametrize("arguments", [["--device", "mps"], ["absent.gguf"]])
def test_a_mistake_is_one_line(arguments, call):
    code, out, err = call("doctor", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)


def test_it_reports_a_torch_that_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libsycl.so.8: cannot open shared object file')")
    done = run_command("doctor", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert (done.returncode, done.stderr) == (1, "")
    assert "libsycl.so.8" in done.stdout and "reinstall torch" in done.stdout


def test_a_triton_that_cannot_start_is_tried_once(call, triton_device, monkeypatch):
    launch = mock.Mock(side_effect=RuntimeError("Failed to find C++ compiler"))
    monkeypatch.setattr(norm, "launch", launch)
    code, out, _ = call("doctor", "--device", triton_device)
    assert (code, launch.call_count) == (1, 1) and "norm, does not run (RuntimeError: Failed to find C++" in out
