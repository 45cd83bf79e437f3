"""The experts' activation, scales and biases reach whoever computes them, and the plan counts them."""

import pytest
import torch

import strata_triton as st
from strata_triton.kernels.cpu import pool
from strata_triton.modelfile import open_model
from strata_triton.models import read_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.experts.cpu.prefill import CpuPrefill
from strata_triton.runtime.experts.grouped import GroupedPrefill
from strata_triton.runtime.planner.needs import Needs
from strata_triton.tools.plan_report import plan_report
from tests.conftest import BEST
from tests.support.blocks import relative_error
from tests.support.cards import SMALL
from tests.support.files import Contents
from tests.support.internals import Stepper, counters_of, plan_of, prefill_then_decode
from tests.support.placement import tokens

IDS, PEER = tokens(70), f"{BEST}@2GiB"
EXACT = SMALL | {"precision": "exact", "prefill": 32, "draft": None}


@pytest.fixture
def model(tiny_models):
    """It has all three."""
    return tiny_models("gpt-oss-scaled")


def watched(monkeypatch, owner, name):
    """Return a list that gets each result of a method."""
    results, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: results.append(method(*given)) or results[-1])
    return results


def expected_logits(model):
    return model.reference(torch.tensor([IDS])).logits[0].detach()


def test_the_cache_a_group_and_a_peer_give_the_resident_bits(model, monkeypatch):
    groups = watched(monkeypatch, GroupedPrefill, "_complete")
    with st.load(model.gguf, **EXACT) as llm:
        expected, whole = prefill_then_decode(llm, IDS, 3), plan_of(llm).expert_bytes
    assert (expected - expected_logits(model)).abs().max() < 5e-5
    for options in [{"ram": whole // 3}, {"peer": PEER}, {"peer": PEER, "ep_prefill": False, "ram": whole}]:
        with st.load(model.gguf, expert_cache=whole // 4, **EXACT, **options) as llm:
            assert torch.equal(prefill_then_decode(llm, IDS, 3), expected), options
            assert counters_of(llm).peer_rows if "peer" in options else groups and counters_of(llm).expert_misses


@pytest.mark.parametrize("path", ["xmx", pytest.param("xmx-staged", marks=pytest.mark.slow)])
def test_the_triton_kernels_give_the_same_bits_from_the_cache(path, model, triton_device):
    options = SMALL | {"device": str(triton_device), "prompt_path": path, "draft": None}
    with st.load(model.gguf, **options) as llm:
        expected, whole = prefill_then_decode(llm, IDS[:10], 1), plan_of(llm).expert_bytes
    with st.load(model.gguf, expert_cache=whole // 4, ram=2 * whole, **options) as llm:
        assert torch.equal(prefill_then_decode(llm, IDS[:10], 1), expected)


def test_the_cpus_pool_applies_them(model, monkeypatch):
    with st.load(model.gguf, **EXACT | {"cpu_share": 1, "draft": "ngram"}, expert_cache="40KiB", ram="1GiB") as llm:
        computed = watched(monkeypatch, pool.ExpertPool, "serve")
        found = prefill_then_decode(llm, IDS, 20)
    assert sum(computed) > 0 and (found - expected_logits(model)).abs().max() < 5e-5


def test_the_cpus_part_of_a_prompt_applies_them(model, monkeypatch):
    jobs = watched(monkeypatch, CpuPrefill, "submit")
    with st.load(model.gguf, **SMALL) as llm:
        expected = torch.from_numpy(Stepper(llm).prefill(IDS[:40]))
    with st.load(model.gguf, **SMALL | {"cpu_share": 0.6}, expert_cache="40KiB", ram="1GiB") as llm:
        found = torch.from_numpy(Stepper(llm).prefill(IDS[:40]))
    assert jobs and relative_error(found, expected) < 2e-3


def test_the_plan_counts_them_on_the_main_card_and_on_a_peer(model, tmp_path):
    contents = Contents.read(model.gguf)
    names = [name for name in contents.tensors if name.endswith(("_exps.bias", "_exps.scale"))]
    size = sum(contents.tensors.pop(name).nbytes for name in names)
    options = LoadOptions(device="cpu", expert_cache=40_000, peer="cpu@1GiB", context=128)
    files = model.gguf, contents.write(tmp_path / "plain.gguf")
    whole, plain = (plan_report(open_model(file), options) for file in files)
    assert whole["cards"][0]["vram"]["buffers"] - plain["cards"][0]["vram"]["buffers"] == size > 0
    whole, plain = (Needs.of(read_model(open_model(file)), options, repacked=False) for file in files)
    assert whole.dense_bytes - plain.dense_bytes >= size
