import json
import os
import sys

import pytest
import torch

from strata_triton.kernels.backend import kernels_for
from strata_triton.support import ipex
from tests.support.command import run_command

MODULE = "intel_extension_for_pytorch"


def install(folder, version, source, entry_points=""):
    (folder / f"{MODULE}.py").write_text(f"__version__ = {version!r}\n{source}\n")
    record = folder / f"{MODULE}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {ipex.DISTRIBUTION}\nVersion: {version}\n")
    (record / "entry_points.txt").write_text(entry_points)


@pytest.fixture
def activate(tmp_path, monkeypatch):
    """Install an IPEX beside some torch, and start the Triton backend as on an XPU."""

    def run(version, torch_version, source=""):
        install(tmp_path, version, source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch, "__version__", torch_version)
        monkeypatch.setattr(ipex, "activate", ipex.activate.__wrapped__)
        kernels_for(torch.device("xpu:0"))

    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    yield run
    sys.modules.pop(MODULE, None)


@pytest.mark.parametrize(
    ("version", "torch_version", "fits"),
    [
        ("2.8.10+xpu", "2.8.0+xpu", True),
        ("2.8.0", "2.8.0+cu128", True),
        ("2.8.10+xpu", "2.13.0+xpu", False),
        ("2.1.40+xpu", "2.10.0+xpu", False),
        ("2.8.0", "2.8.0+xpu", False),
        ("2.8.10+xpu", "2.8.0+cpu", False),
    ],
)
def test_it_is_imported_only_if_it_fits(version, torch_version, fits, activate):
    activate(version, torch_version)
    assert (ipex.in_use(), ipex.mismatch() is None) == (version if fits else None, fits)


def test_one_that_fits_but_does_not_import_is_a_warning(activate, caplog):
    activate("2.8.10+xpu", "2.8.0+xpu", "raise OSError('libmkl_sycl_blas.so.5: cannot open shared object file')")
    assert ipex.in_use() is None and "libmkl_sycl_blas" in caplog.text


def test_a_mismatched_one_does_no_harm_even_if_torch_would_import_it_and_doctor_names_it(tmp_path, tiny):
    install(tmp_path, "2.1.40+xpu", "import os; os._exit(127)", f"[torch.backends]\nipex = {MODULE}:start\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = run_command("doctor", tiny.gguf, "--device", "cpu", "--json", PYTHONPATH=path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["reply"] and report["ipex_in_use"] is None
    assert "IPEX 2.1.40+xpu needs torch 2.1" in str(report["faults"])
