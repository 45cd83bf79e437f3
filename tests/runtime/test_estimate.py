"""The estimate of `plan` against the speeds that docs/performance.md has measured."""

import functools
import re
from dataclasses import replace

import pytest

from perf import synth_model
from strata_triton.models import read_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner.estimate import decode_speed
from strata_triton.runtime.planner.layout import lay_out
from strata_triton.runtime.planner.machine import Machine
from strata_triton.support import host
from strata_triton.support.sizes import GIB
from strata_triton.tools.target import ASSUMED
from tests.support.command import ROOT
from tests.support.files import write_hollow

PAGE = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
# As that page gives them.
H100 = {"vram": 2930e9, "bus": 54e9, "ram": 140e9, "disk": 2.5e9, "cores": 16}
NARROW = H100 | {"bus": 18.4e9, "ram": 98e9, "cores": 8}
PCS = {
    "22.5 GiB, ample RAM": (22.5, 128, H100),
    "11 GiB, ample RAM": (11, 128, H100),
    "the narrow PC, 11 GiB, **emulated**": (11, 128, NARROW),
    "a small PC, 22.5 GiB": (22.5, 32, H100),
    "a small PC, 11 GiB": (11, 32, H100),
}


def measured(row):
    """The first figure of the first row of that name is our decode speed."""
    return float(re.search(rf"^\| {re.escape(row)} \| ([\d.]+) [/|]", PAGE, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def read(spec_name, layers=None):
        spec = synth_model.MODELS[spec_name]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(synth_model, "vocabulary", lambda *_: {})  # no plan reads it, and it is slow to write
            path, has_head = tmp_path_factory.mktemp("m") / "m.gguf", spec_name == "flash-next"
            return read_model(write_hollow(path, spec, layers or spec.layers, has_head))

    return read


def estimate(model, vram, ram, rates):
    machine = replace(Machine.imagined("cuda", int(vram * GIB), None), ram=host.ram_of_a_desktop(ram * GIB))
    return decode_speed(*lay_out(model, LoadOptions(vram=int(vram * GIB)), machine), rates.get)


@pytest.mark.parametrize("name", synth_model.MODELS)
def test_resident_models(name, models):
    assert estimate(models(name), 78, 128, H100) == pytest.approx(measured(f"`{name}`"), rel=0.3)


@pytest.mark.parametrize("row", PCS)
def test_pcs_with_less_vram_and_ram(row, models):
    assert estimate(models("flash-next"), *PCS[row]) == pytest.approx(measured(row), rel=0.3)


def test_gpt_oss_in_11_gib(models):
    speed = float(re.search(r"cut to 24 layers, decodes in 11 GiB at (\d+)", PAGE)[1])
    assert estimate(models("gpt-oss-120b", 24), 11, 128, H100) == pytest.approx(speed, rel=0.3)


@pytest.mark.parametrize(("row", "experts", "dense"), [("IQ4_XS", "IQ4_XS", "Q8_0"), ("F16", "BF16", "BF16")])
def test_granite_on_two_cores(row, experts, dense, tmp_path):
    """A Qwen of Granite's sizes stands in for it, and BF16 for F16."""
    sizes = {"layers": 24, "width": 1024, "vocab": 49155, "first_special": 49000, "attention": (16, 8, 64)}
    types = {"gate_up": {experts: 24}, "down": {experts: 24}, "dense": (dense,), "head": dense}
    spec = synth_model.MODELS["qwen3-30b"]._replace(moe=(32, 8, 512), **sizes, **types)
    model = read_model(write_hollow(tmp_path / "m.gguf", spec, 24))
    machine = Machine("cpu", "cpu", 20 * GIB, host.ram_of_a_desktop(24 * GIB), repacked=False, shares_ram=True)
    speed = decode_speed(*lay_out(model, LoadOptions(), machine), (ASSUMED | {"cores": 2}).get, has_avx512=True)
    assert speed == pytest.approx(measured(row), rel=0.3)
