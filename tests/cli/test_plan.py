"""`plan` for a repository, and for a machine that is described."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from perf import synth_model
from strata_triton.modelfile import open_model
from strata_triton.options import LoadOptions
from strata_triton.support.sizes import GIB, MIB
from strata_triton.tools import quantizations, target
from tests.support.files import write_hollow

# Flash-Next's sizes, with a vocabulary that is quick to write and read.
FLASH = synth_model.MODELS["flash-next"]._replace(vocab=4096, first_special=4000)
SPECS = {
    "Q2_0": FLASH._replace(gate_up={"Q2_0": 48}, down={"Q2_0": 48}),
    "IQ3_XXS": FLASH,
    "Q8_0": FLASH._replace(gate_up={"Q8_0": 48}, down={"Q8_0": 48}),
    "Coder-IQ3_S": FLASH._replace(gate_up={"IQ3_S": 48}, moe=(256, 10, 640)),
}
PC = "--vram", "12GiB", "--device", "xpu:9"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantizations")
    return {f"{tag}/m-{tag}.gguf": write_hollow(folder / tag, spec, 48).paths[0] for tag, spec in SPECS.items()}


@pytest.fixture
def repository(hub, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100 * GIB))
    hub.files = files | {"m-Q5_0.gguf": b"<html>", "mmproj-F16.gguf": b"", "mtp-m-Q8_0.gguf": b""}
    return hub


def test_a_repository_is_compared_from_its_headers(repository, files, call):
    code, out, err = call("plan", "hf:some/model", *PC, "--machine-ram", "32GiB")
    assert code == 0 and "no room" not in err
    assert repository.sent < len(files) * MIB and not repository.cache.exists()
    rows = {line.split()[0]: line for line in out.splitlines() if line.strip()}
    assert "Tokens/s, estimated" in rows["Quantization"] and "assumed: VRAM 400 GB/s" in out
    assert rows["Q5_0"].endswith("will not run") and "is a web page" in rows["Q5_0:"]
    assert rows["IQ3_S"].endswith("a variant with 256 experts") and rows["Q8_0"].endswith("GiB too small")
    assert rows["Q2_0"].endswith("recommended") and out.endswith("  strata-triton serve hf:some/model:Q2_0\n")
    assert f"{files['Q2_0/m-Q2_0.gguf'].stat().st_size / GIB:.2f} GiB" in rows["Q2_0"]


def test_more_ram_gets_a_more_precise_file_whose_plan_is_that_of_the_downloaded_one(repository, files, call):
    flags = *PC, "--machine-ram", "64GiB", "--rates", "vram=900, bus=25 GB/s", "--json"
    report = json.loads(call("plan", "hf:some/model", *flags)[1])
    assert report["recommended"] == "hf:some/model:IQ3_XXS"
    assert report["rates"]["bus"] == {"value": 25e9, "source": "stated"}
    (plan,) = (entry["plan"] for entry in report["quantizations"] if entry["model"] == report["recommended"])
    for name in (report["recommended"], files["IQ3_XXS/m-IQ3_XXS.gguf"]):
        assert plan.items() <= json.loads(call("plan", name, *flags)[1]).items()


def test_a_plan_stays_within_the_machines_ram(files, call):
    model = files["IQ3_XXS/m-IQ3_XXS.gguf"]
    plan = json.loads(call("plan", model, *PC, "--machine-ram", "32GiB", "--json")[1])
    assert 23.9 * GIB < plan["ram_bytes"] <= (32 - 4 - 4) * GIB  # other programs, and the headroom
    capped = json.loads(call("plan", model, *PC, "--machine-ram", "32GiB", "--ram", "8GiB", "--json")[1])
    assert 7.9 * GIB < capped["ram"]["pinned_experts"] <= 8 * GIB
    assert capped["estimated_decode_tok_s"] < plan["estimated_decode_tok_s"]
    rates = "--rates", "ram=40,disk=2"
    assert "--machine-ram plans for a PC with 32.00 GiB in all" in call("plan", model, *PC, "--ram", "32GiB", *rates)[2]


def test_the_cpu_reads_from_the_disk_what_its_ram_cannot_hold(files, call):
    flags = files["IQ3_XXS/m-IQ3_XXS.gguf"], "--device", "cpu", "--json", "--machine-ram"
    small, large = (json.loads(call("plan", *flags, size)[1]) for size in ("32GiB", "64GiB"))
    assert 0.3 < small["expert_parts"]["file"] < 0.6 and large["expert_parts"] == {"vram": 0, "ram": 1, "file": 0}
    assert "disk" in small["rates"] and "disk" not in large["rates"]


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ({2: 200, 4: 120, 8.5: 40, 16: 35}, 8.5),
        ({2: 100, 4: 31, 8.5: 29}, 4),
        ({2: 27, 3: 19, 4: 17}, 3),
        ({2: 9, 3: 8}, 2),
        ({16: 3, 32: 1}, 16),
    ],
)
def test_the_recommendation_trades_bits_for_speed(speeds, expected):
    entries = [
        {"model": str(bits), "bits_per_weight": bits, "bytes": 1, "plan": {"estimated_decode_tok_s": speed}}
        | {"missing_disk_bytes": 0, "is_variant": False}
        for bits, speed in speeds.items()
    ]
    assert quantizations.recommend(entries) == str(expected)


def test_this_machines_rates_are_measured(tiny, call, tmp_path):
    out = call("plan", tiny.gguf, "--device", "cpu")[1]
    assert re.search(r"Estimated decode speed: about \d+ tokens/s\n.*\n  measured: RAM [\d.]+ GB/s, \d+ cores", out)
    if open_model(tiny.gguf).shards[0].has_direct_reads:
        assert 1e6 < target._rate_of_a_trial_file(tmp_path) < 1e12 and not list(tmp_path.iterdir())
    assert target._rate_of_a_trial_file(tmp_path / "absent") is None
    here = target.Target(LoadOptions(device="cpu"))  # the file is too small to time
    assert here.rate(open_model(tiny.gguf), "disk") == 2.5e9 and here.rates["disk"].source == "assumed"
