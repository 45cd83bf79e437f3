"""Dense, looped and windowed models: no placement, neighbour, draft or checkpoint changes what a plain run gives."""

import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels.slot_table import Serving
from strata_triton.runtime import kv_cache
from strata_triton.runtime.experts import prefill
from strata_triton.runtime.experts.serving import ServingChooser
from strata_triton.runtime.planner.plan import Plan
from tests.conftest import BEST
from tests.support.batching import check_bits_together_and_alone, recite, steps_in, watch_batches
from tests.support.cards import sized, split_short_chunks
from tests.support.drafts import forced, rig
from tests.support.families import FAMILIES
from tests.support.graphs import pretend_graphs
from tests.support.internals import (
    Stepper,
    check_slot_table,
    check_tiers,
    counters_of,
    plan_of,
    prefill_then_decode,
    runner_of,
)
from tests.support.placement import tokens

WITH_EXPERTS = [name for name in FAMILIES if name != "qwen35"]
WINDOWED = ["inkling2_loop", "gemma4", "gpt-oss"]
PLAIN = {"device": "cpu", "precision": "exact", "context": 192, "prefill": 48, "parallel": 1, "draft": None}
PLAIN |= {"short_read": 0, "cpu_share": 0, "threads": 1}
DRAFTING = PLAIN | {"draft": "ngram"}
IDS, STEPS = tokens(150), 6  # a window's ring goes round after 128
CLOSE = 5e-5


class Plain(NamedTuple):
    path: object
    logits: torch.Tensor  # of IDS, whose last STEPS were decoded
    expert_bytes: int

    def error(self, rows, first):
        return np.abs(np.asarray(rows) - self.logits[first : first + len(rows)].numpy()).max()


@pytest.fixture(scope="module")
def plain_runs(tiny_models):
    @functools.cache
    def run(name):
        with st.load(path := tiny_models(name).gguf, **PLAIN) as llm:
            return Plain(path, prefill_then_decode(llm, IDS, STEPS), plan_of(llm).expert_bytes)

    return run


@pytest.fixture
def plain(name, plain_runs):
    return plain_runs(name)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_every_placement_gives_the_same_bits(plain, monkeypatch, caplog):
    monkeypatch.setattr(prefill, "_PREFETCH_TOKENS", 10)
    whole = plain.expert_bytes
    cached = PLAIN | {"expert_cache": whole // 4, "ram": 0}
    for options in [
        {"ram": 2 * whole},  # its chunks go as a group
        {"ram": whole // 2},
        {
            "ram": whole // 5,
            "helpers": [f"cpu@{whole // 3}"],
            "peer": sized(plain.path, "cpu", "peer", whole // 4, **cached),
        },
        {"peer": "cpu@1GiB"},
    ]:
        with st.load(plain.path, **cached | options) as llm:
            assert torch.equal(prefill_then_decode(llm, IDS, STEPS), plain.logits), options
            counts = counters_of(llm)
            assert counts.peer_rows if "peer" in options else plan_of(llm).group_size(all_logits=True) > 1
            if plan_of(llm).pools:
                assert 0 < counts.expert_misses < counts.routes
                assert torch.equal(llm.logits(IDS[:48]), plain.logits[:48]), options
                check_slot_table(llm)
                check_tiers(llm)
    assert "slower" not in caplog.text


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_micro_batches_beside_a_peer(plain, monkeypatch):
    split_short_chunks(monkeypatch)
    with st.load(plain.path, **PLAIN | {"prefill": 192}, expert_cache=plain.expert_bytes // 4, peer="cpu@1GiB") as llm:
        assert plain.error(llm.logits(IDS), 0) < CLOSE and counters_of(llm).peer_rows


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_cpu_computes_a_share_of_verify_batches_and_prompts(plain):
    options = DRAFTING | {"expert_cache": plain.expert_bytes // 4, "ram": "1GiB", "cpu_share": 0.6}
    with st.load(plain.path, **options) as llm:
        assert plain.error(forced(rig(llm, IDS, wrong=0.3), IDS[:40], 10), 10) < CLOSE
        check_slot_table(llm)
    with st.load(plain.path, **options | {"precision": "fast"}) as llm:
        assert plan_of(llm).prompts_use_cpu and plain.error([Stepper(llm).prefill(IDS[:20])], 19) < 2e-2


@pytest.mark.parametrize("name", FAMILIES)
def test_rejected_drafts_leave_no_trace(plain):
    with st.load(plain.path, **DRAFTING | {"spec": 8}) as llm:
        assert plain.error(forced(rig(llm, IDS, wrong=0.3), IDS, 110), 110) < CLOSE
        assert 0 < counters_of(llm).accepted < counters_of(llm).drafted


@pytest.mark.parametrize("name", FAMILIES)
def test_a_row_keeps_its_bits_beside_others(name, tiny_models, monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    check_bits_together_and_alone(tiny_models(name).gguf, monkeypatch, 3, length=24, device="cpu", threads=1)


@pytest.mark.parametrize("name", FAMILIES)
def test_padded_graphs_and_checkpoints_inside_them(plain, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    cached = {"expert_cache": plain.expert_bytes // 4, "ram": "1GiB"} if plain.expert_bytes else {}
    with st.load(plain.path, **PLAIN | {"device": str(BEST), "prefill": 32, "spec": 1} | cached) as llm:
        stepper = Stepper(llm)
        assert runner_of(llm).prefill_graphs.padded_length(25) == 32
        stepper.prefill(IDS[:20] + [1] * 5, 20)
        assert plain.error([stepper.prefill(IDS[:45], 0), stepper.decode(IDS[45])], 44) < CLOSE
        assert stepper.cached == 20
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_comes_back_from_the_folder(plain, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    for ids, cached in [(IDS[:135] + [1] * 5, 0), (IDS, 135)]:
        with st.load(plain.path, prefix_cache_dir=tmp_path, **PLAIN) as llm:
            stepper = Stepper(llm)
            logits = stepper.prefill(ids, 135)
            assert stepper.cached == cached
            stepper.close()
    assert plain.error([logits], len(IDS) - 1) < CLOSE and not caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sequence_goes_on_after_a_swap(plain, monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    monkeypatch.setattr(kv_cache, "_EXTENT_PAGES", 1)
    monkeypatch.setattr(Plan, "kv_limit", property(lambda plan: plan.needs.layout.bytes_for(17, 2)))
    with st.load(plain.path, **PLAIN | {"parallel": 2}) as llm:
        batches, swapped = watch_batches(llm, monkeypatch), mock.Mock(wraps=llm.engine.admission.swap_out)
        monkeypatch.setattr(llm.engine.admission, "swap_out", swapped)
        first, second = recite(llm, [IDS[:140], IDS[:140]], 120)
    assert swapped.called and [1, 1] in steps_in(batches)
    assert sum(batch for batch in batches if isinstance(batch, int)) == 120 + 121, "none is prefilled again"
    assert max(plain.error(first, 119), plain.error(second, 120)) < CLOSE


@pytest.mark.parametrize("name", WINDOWED)
def test_a_step_that_is_repeated_needs_no_copy_of_the_rings(plain, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    monkeypatch.setattr(ServingChooser, "choose", lambda chooser, barred: Serving.KERNELS)
    half = plain.expert_bytes // 2
    with st.load(plain.path, **DRAFTING | {"prefill": 8, "spec": 2}, expert_cache=half, ram=half // 2) as llm:
        repeats, needs = [], plan_of(llm).needs
        assert needs.saved_state_bytes == 0 < needs.layout.state_bytes
        for step in runner_of(llm).decode_steps.values():
            graph = step.graphs[Serving.HOST]
            graph.run = lambda run=graph.run: repeats.append(run())
        assert plain.error(forced(rig(llm, IDS, wrong=0.3), IDS[:30], 5), 5) < CLOSE
    assert repeats and "eagerly" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inkling2_loop-nvfp4", "gpt-oss-mxfp4", "gemma4", "deepseek2", "glm4moe"])
def test_the_triton_kernels_give_the_same_bits_in_every_placement(name, tiny_models, triton_device):
    path, options = tiny_models(name).gguf, PLAIN | {"device": str(triton_device), "precision": "fast", "prefill": 10}
    with st.load(path, **options) as llm:
        expected, whole = prefill_then_decode(llm, IDS[:22], 2), plan_of(llm).expert_bytes
    cached = options | {"expert_cache": whole // 3, "ram": whole // 3}
    for placement in (cached, cached | {"peer": sized(path, triton_device, "peer", whole // 3, **cached)}):
        with st.load(path, **placement) as llm:
            assert torch.equal(prefill_then_decode(llm, IDS[:22], 2), expected)
