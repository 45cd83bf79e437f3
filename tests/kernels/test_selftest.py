"""The check of a model's kernels at its first load."""

import json
import threading
from unittest import mock

import pytest
import torch
import triton

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels.gpu import gemm, matmul, norm, staged
from strata_triton.kernels.gpu.cast import Activations
from strata_triton.kernels.gpu.launching import Variant, compile_in_parallel, in_dry_run
from strata_triton.kernels.parity import preparing
from strata_triton.kernels.parity.check import Check
from strata_triton.kernels.parity.ledger import Ledger
from strata_triton.kernels.parity.selftest import compile_and_check
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tuning import choosing, table
from strata_triton.kernels.tuning.problems import Measurement, Problem, Product, bucket_of
from tests.support.blocks import relative_error
from tests.support.layer import PATHS, Layer


@pytest.fixture
def ran(monkeypatch):
    checks, run = [], Check.run
    monkeypatch.setattr(Check, "run", lambda check, device: (checks.append(check), run(check, device))[1])
    return checks


@pytest.fixture
def check_a_norm(triton_device):
    residual, weight = torch.zeros(1, 32, device=triton_device), torch.ones(32, device=triton_device)
    return lambda: compile_and_check(lambda: norm.add_norm(residual, residual, 1.0, weight, 1.0), triton_device, False)


def new_process():
    choosing._set_aside.clear()
    choosing.forget()


def test_a_wrong_path_is_set_aside_before_any_text_and_stays_so(tiny, triton_device, ran, monkeypatch, caplog):
    ids = list(range(10))
    monkeypatch.setattr(preparing, "interpreted", lambda device: False)
    monkeypatch.setattr(matmul, "gemm", lambda x, *rest: gemm.gemm(Activations(x.values * 1.01), *rest))
    monkeypatch.setitem(matmul._GEMMS, "xmx", matmul.gemm)
    monkeypatch.setattr(choosing, "default_path", lambda family: "xmx")
    options = {"device": str(triton_device), "prefill": 10}
    with st.load(tiny.gguf, **options) as llm:
        assert caplog.text.count("the xmx path is set aside") == 1 and "differs from its reference" in caplog.text
        assert relative_error(llm.logits(ids), tiny.reference(torch.tensor([ids])).logits[0]) < 3e-3
    assert {check.path for check in ran} == {None, *PATHS}  # what took its place was checked too

    new_process()
    ran.clear()
    st.load(tiny.gguf, **options).close()
    assert (ran, caplog.text.count("the xmx path is set aside")) == ([], 2)
    with pytest.raises(st.StrataError, match=r"xmx failed the kernels' check.*leave the path to 'auto'"):
        st.load(tiny.gguf, **options, prompt_path="xmx")


def test_paths_that_do_not_start_are_set_aside_but_tried_again_next_time(triton_device, monkeypatch, caplog):
    layer = Layer(triton_device, ("Q4_0",) * 3, experts=2, width=32, inner=32)
    inputs = layer.inputs(9)

    def refuse(*arguments, **options):
        if not in_dry_run():
            raise RuntimeError("ZE_RESULT_ERROR_MODULE_BUILD")

    with monkeypatch.context() as broken:
        for owner, name in [(gemm, "launch"), (staged, "launch"), (torch.Tensor, "baddbmm_")]:
            broken.setattr(owner, name, refuse)
        with pytest.raises(st.StrataError, match=r"failed the kernels' check.*update the driver"):
            compile_and_check(lambda: layer.run(*inputs), triton_device, False)
    assert caplog.text.count("ZE_RESULT_ERROR_MODULE_BUILD") == 3
    new_process()
    compile_and_check(lambda: layer.run(*inputs), triton_device, False)
    assert not choosing._set_aside[triton_device]


def test_a_path_that_is_set_aside_loses_to_the_next_best_tuned_one(triton_device):
    parts = [tensor._matrices for tensor in Layer(triton_device, ("Q4_0",) * 3, experts=1).tensors[:2]]
    product = Product(("Q4_0",) * 2, 96, 64)
    tile = choosing.on_path(triton_device, product, 300, "xmx-staged").tile
    outcome = {path: Measurement(tile, time, 0.0) for path, time in zip(PATHS, (1, 3, 2), strict=True)}
    table.add(table.Key.of(triton_device), {Problem(product, bucket_of(300)): outcome})
    for failed, expected in [("xmx", "onemkl"), ("onemkl", "xmx-staged")]:
        choosing.set_aside(triton_device, failed)
        assert choosing.choose(parts, 300, False, PathRules(gate_up_max=0)).path == expected


def test_a_wrong_kernel_that_nothing_can_replace_is_an_error(check_a_norm, monkeypatch):
    launch = norm.launch
    monkeypatch.setattr(norm, "launch", lambda *given, **more: launch(*given[:13], 0.31, *given[14:], **more))
    with pytest.raises(st.StrataError, match=r"norm differs from its reference.*device 'cpu'"):
        check_a_norm()


def test_launchers_are_built_on_threads_but_only_the_caller_loads_one(monkeypatch):
    """Triton 3.6 loads them all into one module, so two threads at once could swap theirs."""
    building, loading, kernel = [], [], mock.MagicMock()
    driver = mock.Mock(launcher_cls=lambda source, metadata: building.append(threading.get_ident()))
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock(active=driver))
    kernel.run.return_value.__getitem__.side_effect = lambda grid: loading.append(threading.get_ident())
    variants = [Variant(kernel, (size,), ()) for size in range(3)]
    assert compile_in_parallel(variants, torch.device("cpu"), lambda count: None) == {}
    assert loading == [threading.get_ident()] * 3 and len(building) == 3 and not set(building) & set(loading)


def test_each_check_runs_once_for_a_driver(check_a_norm, ran, monkeypatch):
    counts = []
    for driver in ("1.0", "1.0", "1.1", "1.0"):
        monkeypatch.setattr(devices, "name_and_driver", lambda device, driver=driver: ("Arc", driver))
        check_a_norm()
        counts.append(len(ran))
    assert counts == [2, 2, 4, 4]


@pytest.mark.parametrize("damage", ["", "[]", '{"errors": 3}', "[" * 100_000, "newer"], ids=range(5))
def test_a_damaged_record_only_makes_the_checks_run_again(damage, check_a_norm, ran, triton_device):
    check_a_norm()
    path = Ledger(triton_device).path
    sound = json.loads(path.read_text())
    path.write_text(json.dumps(sound | {"version": 2}) if damage == "newer" else damage)
    check_a_norm()
    assert (len(ran), json.loads(path.read_text()), sound["version"]) == (4, sound, 1)


def test_a_cache_that_cannot_be_written_is_a_warning(check_a_norm, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    check_a_norm()
    assert "checks the kernels again" in caplog.text
