"""The cache by itself: its policy, and its slot table under random routes and interruptions."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import startup
from strata_triton.kernels.formats.layouts import SUPPORTED
from strata_triton.kernels.parity.placement import Admit, CopyExperts, Fetch
from strata_triton.kernels.slot_table import FIRST_TICK, HALF_LIFE, TICKS, warmed
from strata_triton.models.batch import Inputs, Mode, Routes
from strata_triton.runtime.experts import prefill
from strata_triton.runtime.planner import one_card, plan
from tests.support.internals import check_slot_table, check_tiers, experts_of, in_ram, resident
from tests.support.placement import EXPERTS, LAYERS, USED, WHOLE, expert_sizes, interrupted_at, tokens

OPTIONS = {"context": 64, "prefill": 64, "cpu_share": 0}


@pytest.mark.parametrize("name", SUPPORTED)
def test_fetch(name, triton_device):
    assert Fetch(name, 512, pinned=True).run(triton_device) == (0, "")


def test_copy(triton_device):
    assert CopyExperts().run(triton_device) == (0, "")


@pytest.mark.parametrize(("experts", "used"), [(512, 10), (7, 7), (33, 1)])
def test_admit(experts, used, triton_device):
    assert Admit(experts, used).run(triton_device) == (0, "")


def test_heat_follows_the_decayed_sum_of_uses():
    times = FIRST_TICK + TICKS * np.cumsum(np.random.default_rng(0).geometric(0.1, 200))
    heat = 0
    for count, now in enumerate(times, 1):
        heat = warmed(heat, now)
        assert (heat - now) / HALF_LIFE == pytest.approx(
            np.log2(np.exp2((times[:count] - now) / HALF_LIFE).sum()), abs=0.1
        )


def through(llm, x, ids):
    """Each layer's experts on the same rows, as the engine would call them."""
    experts, weights = experts_of(llm), torch.full(ids.shape[1:], 1 / USED, device=x.device)
    mode = Mode.PREFILL if len(x) > 8 else Mode.SHORT_PREFILL
    with devices.using(x.device), experts.working():
        experts.prepare_chunk(mode, len(x), all_logits=True)
        batch = experts.batch(mode, None, 0, len(x))
        routes = [Routes(layer, x, ids[layer].clone(), weights, len(x)) for layer in range(LAYERS)]
        return torch.stack([batch.experts.submit(layer, batch).wait() for layer in routes])


@pytest.mark.parametrize("rows", [3, 18], ids=["the hits first", "the GEMM"])
def test_a_step_with_misses_gives_the_bits_of_resident_experts(rows, mixed, triton_device):
    rng, found = np.random.default_rng(0), []
    ids = torch.from_numpy(rng.random((rows, EXPERTS)).argsort(1)[:, :USED].astype(np.int32)).to(triton_device)
    x = torch.from_numpy(rng.standard_normal((rows, 256), np.float32)).to(triton_device)
    for options in ({}, {"expert_cache": WHOLE // 2, "ram": 2 * WHOLE}):
        with st.load(mixed, device=str(triton_device), parallel=18, draft=None, **OPTIONS, **options) as llm:
            experts = experts_of(llm)
            with devices.using(x.device), experts.working():
                for count in (1, rows):  # the first step brings some of the second one's experts in
                    batch = experts.batch(Mode.DECODE, Inputs(None, {}, count), 0, 1)
                    routes = Routes(0, x[:count], ids[:count], ids[:count] / EXPERTS, batch.chunk or count)
                    result = batch.experts.submit(routes, batch).wait()
                experts.count_misses()
            found.append(result)
            assert batch.chunk == (rows <= 16) and (experts.counters.expert_misses > USED) == bool(options)
    assert torch.equal(*found)


def test_a_frequent_expert_outlasts_newer_ones_until_it_grows_old(mixed):
    with st.load(mixed, expert_cache=7 * sum(expert_sizes()), **OPTIONS) as llm:
        device = llm.engine.device

        def steps(*routes):
            for experts in routes:
                ids = torch.tensor(experts, dtype=torch.int32, device=device).expand(LAYERS, 1, USED)
                through(llm, torch.ones(1, 256, device=device), ids)
            return {expert for layer, expert in resident(llm) if layer == 0}

        passing = [[3, 4, 5], [6, 7, 8], [9, 10, 11], [12, 13, 14]]
        assert steps(*[[0, 1, 2]] * 10, *passing) >= {0, 1, 2, 12, 13, 14}  # LRU would have lost the first three
        assert not steps(*passing * 10) & {0, 1, 2}


@pytest.mark.parametrize("seed", range(8))
def test_random_routes_and_interruptions(seed, mixed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(prefill, "_PREFETCH_TOKENS", 10)
    if seed in (3, 4, 5):
        monkeypatch.setattr(startup, "reads_host_memory", lambda *_: False)
    sizes = [(0.03, 0), (0.2, 0.6), (0.4, 2), (0.5, 0), (0.7, 0.6), (0.95, 2), (0.4, 0.3), (0.05, 0.5)]
    size, ram = (int(WHOLE * part) for part in sizes[seed])
    with st.load(mixed, **OPTIONS) as whole:
        place, device = one_card.place, whole.engine.device
        monkeypatch.setattr(
            one_card, "place", lambda *given: replace(place(*given), borrowed_bytes=size * (seed % 6) // 5)
        )
        monkeypatch.setattr(plan.Plan, "loan_for", lambda self, tokens, *_: self.borrowed_bytes * tokens // 64)
        with st.load(mixed, expert_cache=size, ram=ram, **OPTIONS) as llm:
            finished, sets_in_ram = 0, set()
            for _ in range(150):
                count = int(rng.choice([1, 1, 1, 2, 8, 9, 20, 64]))
                odds = rng.random((LAYERS, count, EXPERTS)) * np.linspace(1, rng.choice([1, 4]), EXPERTS)
                ids = torch.from_numpy(odds.argsort(2)[..., :USED].astype(np.int32)).to(device)
                x, found = torch.from_numpy(rng.standard_normal((count, 256), np.float32)).to(device), None
                with interrupted_at(int(rng.choice([rng.integers(300), rng.integers(2000), 10**9]))):
                    found = through(llm, x, ids)
                if found is not None:
                    assert torch.equal(found, through(whole, x, ids))
                    check_slot_table(llm)
                    check_tiers(llm)
                    finished += 1
                    sets_in_ram.add(frozenset(in_ram(llm)))
            assert 40 < finished < 130 and (len(sets_in_ram) > 10) == (0 < ram < WHOLE)


def test_a_cancelled_request_changes_no_later_reply(mixed):
    prompts = [tokens(50, seed) for seed in range(8)]
    with st.load(mixed, context=64, prefill=20, short_read=0) as llm:
        expected = [llm.logits(prompt) for prompt in prompts]
    with st.load(
        mixed, context=64, prefill=20, short_read=0, expert_cache=WHOLE // 2, ram=WHOLE // 2, cpu_share=0
    ) as llm:
        for index, (prompt, logits) in enumerate(zip(prompts, expected, strict=True)):
            reply = None
            with interrupted_at(100 + 311 * index):
                reply = llm.generate(prompt, temperature=0, max_tokens=10)
            assert reply is None and torch.equal(llm.logits(prompt), logits)
            check_slot_table(llm)
