import json
from pathlib import Path

import pytest

import strata_triton as st
from strata_triton.kernels.tuning import problems, workload
from strata_triton.tools import autotune
from tests.support.layer import PATHS


@pytest.fixture
def tune(call, tiny, triton_device, monkeypatch):
    """The command on the tiny model, with one bucket of prompts."""
    monkeypatch.setattr(problems, "BUCKETS", problems.BUCKETS[:2])
    return lambda *more: call("autotune", tiny.gguf, "--device", triton_device, *more)


def test_it_tunes_the_models_shapes_and_a_second_run_only_reports(tune, tiny, triton_device, monkeypatch):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    code, out, err = tune("--json")
    report = json.loads(out)
    assert (code, report["status"], report["untuned"], report["skipped"]) == (0, "complete", 0, [])
    assert [(result["product"], result["load"], list(result["paths"])) for result in report["results"]] == [
        (product, load, paths)
        for product in ("gate/up F16 64x96", "down F16 96x64")
        for load, paths in [("window", ["matvec"]), ("0-3", PATHS)]
    ]
    assert all(0 < best["error"] < 1e-3 for result in report["results"] for best in result["paths"].values())
    assert err.count("best config selected") == 4 and "num_warps" in err
    assert json.loads(Path(report["file"]).read_text())["version"] == 1

    monkeypatch.setattr(workload, "Workload", None)
    monkeypatch.setattr(workload.Trial, "run", None)  # from here on, nothing may be timed
    code, out, _ = tune()
    row, result = out.splitlines()[3].split(), report["results"][1]
    times = [result["paths"][path]["microseconds"] for path in PATHS]
    assert (code, row[3], list(map(float, row[4:7]))) == (0, "0-3", times)
    assert row[7:9] == [PATHS[times.index(min(times))], f"{times[2] / min(times):.2f}x"]
    assert len(st.generate(tiny.gguf, [1] * 3, device=str(triton_device), max_tokens=1, temperature=0).tokens) == 1


def test_an_interrupted_run_keeps_what_it_finished(tune, monkeypatch):
    timed, limit = [], ["xmx"]

    def microseconds(trial):
        if trial._choice.path in limit:
            raise KeyboardInterrupt
        timed.append(trial._choice.path)
        return 1.0

    monkeypatch.setattr(workload.Trial, "microseconds", microseconds)
    code, out, err = tune("--json")
    assert (code, len(json.loads(out)["results"])) == (130, 1) and "interrupted: 3 cases are left" in err
    limit.clear(), timed.clear()
    assert len(json.loads(tune("--json")[1])["results"]) == 4
    assert timed[0] == "xmx"  # it went on where it had stopped


def test_the_time_limit_ends_the_run(tune):
    code, out, err = tune("--json", "--time-limit", 1e-6)
    assert (code, json.loads(out)["results"]) == (0, []) and "time limit: 4 cases are left" in err


def test_without_a_model_it_takes_flash_nexts_shapes():
    layers = autotune.layers_of(None)
    assert (layers.experts, layers.top_k) == (512, 10)
    assert {(len(types), rows, columns) for types, rows, columns in layers.matmuls} == {(2, 640, 2560), (1, 2560, 640)}


def test_mistakes(call, tune, contents, tmp_path, monkeypatch):
    contents.tensors = {name: data for name, data in contents.tensors.items() if "exps" not in name}
    dense = contents.write(tmp_path / "dense.gguf")
    found = [call("autotune", dense), tune("--time-limit", 0), tune("--time-limit", "nan")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(dense))
    for (code, out, err), message in zip(
        [*found, tune()], ["no routed experts", "positive", "positive", "XDG_CACHE_HOME"], strict=True
    ):
        assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_the_cpu_has_nothing_to_tune(call):
    code, _, err = call("autotune", "--device", "cpu")
    assert code == 2 and "nothing to tune" in err
