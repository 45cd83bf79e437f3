"""`llm.info`, what the monitor sees of an engine, and the time that compiling takes."""

import dataclasses
import time

import numpy as np
import pytest
from numba.core.compiler_lock import global_compiler_lock

import strata_triton as st
from strata_triton.api import TIERS
from strata_triton.runtime.runner import Runner
from tests.support.cards import SMALL, sized
from tests.support.placement import EXPERTS, LAYERS, USED, WHOLE, routes_seen, tokens

GREEDY = {"temperature": 0, "max_tokens": 6}
PLAIN = SMALL | {"device": "cpu", "draft": None}


def tier_counts(activity):
    return {name: int(count) for index, name in enumerate(TIERS) if (count := (activity.tiers == index).sum())}


def test_info_is_frozen_and_has_the_files_sampling(contents, tmp_path):
    contents.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    with st.load(contents.write(tmp_path / "m.gguf"), device="cpu", context=64, parallel=2) as llm:
        info = llm.info
    assert (info.device, info.context, info.parallel, info.drafters) == ("cpu", 64, 2, ("ngram",))
    assert (info.sampling.temperature, info.sampling.top_k, info.sampling.top_p) == (0.6, 20, 1)
    size = sum(tensor.nbytes for name, tensor in contents.tensors.items() if "_exps" in name)
    assert dict(info.tiers) == {"vram": (0, 0), "ram": (10, size), "file": (0, 0)}
    assert info.lines()["sampling"] == "temperature 0.6, top_k 20"
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.context = 1
    with pytest.raises(TypeError):
        info.tiers["ram"] = None


@pytest.mark.parametrize(
    ("ram", "card", "expected"),
    [
        (0, None, {"vram", "file"}),
        (WHOLE // 2, None, {"vram", "ram", "file"}),
        (WHOLE, None, {"vram", "ram"}),
        (0, "peer", {"vram", "peer", "file"}),
        (0, "helpers", {"vram", "helpers", "file"}),
    ],
)
def test_info_and_the_map_count_each_expert_once(ram, card, expected, mixed):
    options = PLAIN | {"expert_cache": WHOLE // 4, "ram": ram}
    if card:
        name = sized(mixed, "cpu", card, WHOLE // 4, **options)
        options[card] = name if card == "peer" else [name]
    with st.load(mixed, **options) as llm:
        look, tiers = llm.watch(), llm.info.tiers
        llm.generate(tokens(40), temperature=0, max_tokens=40)
        seen, slots = tier_counts(look()), sum(pool.slots for pool in llm.engine.plan.pools)
    assert {name for name, tier in tiers.items() if tier.experts} == seen.keys() == expected
    assert tuple(map(sum, zip(*tiers.values(), strict=True))) == (LAYERS * EXPERTS, WHOLE)
    assert seen["vram"] == tiers["vram"].experts == slots


def test_resident_experts_heat_counts_the_real_routes_of_replies(mixed, monkeypatch):
    """On a GPU the ids are those that the graph has left behind."""
    prompt, expected = tokens(3), np.zeros((LAYERS, EXPERTS))
    with st.load(mixed, precision="exact", **PLAIN) as llm, routes_seen(monkeypatch) as seen:
        reply = llm.generate(prompt, **GREEDY).tokens
    for layer, (_, *steps) in seen.items():
        np.add.at(expected[layer], np.ravel(steps), 1)
    with st.load(mixed, precision="exact", **PLAIN | {"device": "auto"}) as llm:
        look = llm.watch()
        assert llm.generate(prompt, **GREEDY).tokens == reply
        llm.logits([1])  # it waits for the device
        assert expected.sum() == 5 * LAYERS * USED and np.array_equal(look().uses, expected)


def test_a_looped_layers_heat_counts_every_pass(tiny_models):
    with st.load(tiny_models("inkling2_loop").gguf, **PLAIN) as llm:
        look, needs = llm.watch(), llm.engine.plan.needs
        llm.generate([1, 2], **GREEDY)
        assert max(needs.passes) > 1
        assert look().uses.sum(1).tolist() == [5 * passes * needs.config.top_k for passes in needs.passes]


def test_throughput_and_the_kv_cache_follow_a_reply(mixed):
    with st.load(mixed, **PLAIN) as llm:
        look, stream = llm.watch(), llm.stream(tokens(50), **GREEDY)
        next(stream)
        during = look()
        stats, after = list(stream)[-1].stats, look()
    assert during.kv_tokens == 50 and 0 < during.kv_bytes <= during.kv_limit
    assert (after.kv_tokens, after.kv_bytes) == (0, 0)
    assert (after.throughput.prompt_tokens, after.throughput.decode_tokens) == (50, 5)
    assert 5 / after.throughput.decode_seconds == pytest.approx(stats.decode_tok_s)


def test_compiling_counts_in_no_speed(mixed, monkeypatch):
    run, clock, late = Runner.run, time.perf_counter, [0]

    def compiling(runner, batch):
        with global_compiler_lock, global_compiler_lock:
            late[0] += 1000
        return run(runner, batch)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + late[0])
    monkeypatch.setattr(Runner, "run", compiling)
    with st.load(mixed, **PLAIN) as llm:
        stats = llm.generate(tokens(10), **GREEDY).stats
    assert late == [6000] and 10 / stats.prompt_tok_s + 5 / stats.decode_tok_s < 500


def test_compiling_ahead_leaves_no_trace(mixed, tmp_path):
    results = []
    for compiles in (False, True):
        options = {"expert_cache": WHOLE // 4, "save_expert_profile": tmp_path / "p"}
        with st.load(mixed, **PLAIN | options) as llm:
            if compiles:
                llm.compile_now()
            stats, activity = llm.generate([0] * 20, **GREEDY).stats, llm.watch()()
        counts = stats.cached_tokens, activity.counters, activity.throughput.prompt_tokens, activity.uses.tolist()
        results.append((counts, (tmp_path / "p").read_text()))
    assert results[0] == results[1]
