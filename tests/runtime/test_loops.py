"""Looped layers, whose experts a token meets several times. The model here repeats some blocks of `mixed`."""

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import models
from strata_triton.kernels.slot_table import CLOCK, FIRST_TICK, TICKS
from strata_triton.models.finder import TensorFinder
from strata_triton.models.qwen3moe import Qwen3Moe
from strata_triton.runtime.experts import prefill
from strata_triton.runtime.experts.cpu.background import BackgroundCopies
from strata_triton.runtime.experts.usage import Usage
from strata_triton.runtime.planner.spreading import spread
from tests.support.cards import SMALL
from tests.support.graphs import pretend_graphs
from tests.support.internals import (
    Stepper,
    cache_of,
    check_slot_table,
    check_tiers,
    counters_of,
    plan_of,
    prefill_then_decode,
    resident,
)
from tests.support.placement import EXPERTS, USED, WHOLE, tokens

OPTIONS = SMALL | {"device": "cpu", "draft": None, "parallel": 1, "threads": 1}
LOOPS = {"in the middle": (0, 1, 2, 1, 2, 1, 2, 3), "of the last layer": (0, 1, 2, 3, 3, 3)}


@pytest.fixture(params=LOOPS.values(), ids=list(LOOPS))
def visits(request, monkeypatch):
    class Looped(Qwen3Moe):
        def __init__(self, finder):
            super().__init__(finder)
            moes = self.moe_layers
            self.blocks = [Qwen3Moe(TensorFinder(self.file)).blocks[layer] for layer in request.param]
            for block, layer in zip(self.blocks, request.param, strict=True):
                block.ffn = moes[layer]

    monkeypatch.setitem(models.ARCHITECTURES, "qwen3moe", Looped)
    return request.param


def test_prefetches_and_reads_ahead_follow_the_visits(visits, mixed, monkeypatch):
    monkeypatch.setattr(prefill, "_PREFETCH_TOKENS", 10)
    with st.load(mixed, **OPTIONS) as llm:
        expected = [prefill_then_decode(llm, tokens(length), 2) for length in (30, 100)]
    ahead, likely = [], prefill.CachedPrefill.likely
    monkeypatch.setattr(prefill.CachedPrefill, "likely", lambda *given: ahead.append(given[1]) or likely(*given))
    for ram in (2 * WHOLE, WHOLE // 2, 0):
        with st.load(mixed, expert_cache=WHOLE // 4, ram=ram, **OPTIONS) as llm:
            ahead.clear()
            assert torch.equal(prefill_then_decode(llm, tokens(30), 2), expected[0])
            assert ram < WHOLE or tuple(ahead) == visits[1:]
            assert torch.equal(prefill_then_decode(llm, tokens(100), 2), expected[1])  # as a group
            check_slot_table(llm)
            check_tiers(llm)


def test_each_pass_counts_its_routes_and_a_token_ages_the_cache_once(visits, mixed, tmp_path):
    with st.load(mixed, expert_cache=WHOLE // 4, save_expert_profile=tmp_path / "hot.json", **OPTIONS) as llm:
        prefill_then_decode(llm, tokens(25), 5)
        assert counters_of(llm).routes == 25 * len(visits) * USED
        assert cache_of(llm).table.counters[CLOCK] == FIRST_TICK + 5 * TICKS
    with st.load(mixed, expert_cache=WHOLE // 8, expert_profile=tmp_path / "hot.json", **OPTIONS) as llm:
        layers = [layer for layer, _ in resident(llm)]
        assert max(layers, key=layers.count) in visits[4:-1]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_later_pass_waits_for_the_background_copies_of_an_earlier_one(graphs, visits, mixed, monkeypatch):
    options = OPTIONS | {"precision": "exact"}
    with st.load(mixed, **options) as llm:
        expected = prefill_then_decode(llm, tokens(30), 20)
    if graphs:
        pretend_graphs(monkeypatch)

    # The copies are as late as they may be: none lands before somebody waits for it.
    late, send, catch_up = [], BackgroundCopies.send, BackgroundCopies.catch_up

    def hold_back(copies):
        late.append(copies._noted)
        copies._noted = None

    def land(copies):
        hold_back(copies)
        while late:
            copies._noted = late.pop(0)
            send(copies)
        catch_up(copies)

    monkeypatch.setattr(BackgroundCopies, "send", hold_back)
    monkeypatch.setattr(BackgroundCopies, "catch_up", land)
    with st.load(mixed, expert_cache=WHOLE // 4, ram=2 * WHOLE, **options | {"cpu_share": 1}) as llm:
        assert (prefill_then_decode(llm, tokens(30), 20) - expected).abs().max() < 2e-5
        check_slot_table(llm)


def test_a_first_prompt_leaves_a_looped_layer_the_slots_of_all_its_passes(visits, mixed):
    with st.load(mixed, expert_cache=WHOLE // 4, ram=2 * WHOLE, **OPTIONS) as llm:
        Stepper(llm).prefill(tokens(40))
        held = np.bincount([layer for layer, _ in resident(llm)])
        assert np.abs(held - plan_of(llm).slot_counts).max() <= 1
        rates = held / [visits.count(layer) for layer in range(len(held))]
        assert np.ptp(rates) <= 1 and held.max() < EXPERTS


def test_a_looped_layers_experts_are_worth_more_to_ram(visits, mixed):
    with st.load(mixed, **OPTIONS) as llm:
        needs = plan_of(llm).needs
    usage = Usage(needs, np.zeros(0, np.int64), np.ones((needs.layers, EXPERTS)))
    assert np.allclose(usage.worth()[:, 0] / usage.worth()[0, 0], [visits.count(layer) for layer in range(4)])
    assert usage.ranking()[0] // EXPERTS in visits[4:-1]


@pytest.mark.parametrize(
    ("budget", "counts"), [(0, (0, 0, 0)), (12, (2, 6, 2)), (25, (5, 10, 5)), (39, (10, 10, 9)), (99, (10, 10, 10))]
)
def test_weighted_parts_grow_in_proportion_until_one_is_full(budget, counts):
    assert spread([10, 10, 10], [1, 1, 2], budget, [1, 3, 1]) == counts
