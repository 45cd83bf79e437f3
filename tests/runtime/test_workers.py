"""Workers that have an address: what crosses to them, their own tiers, and their results."""

import json
import re

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.runtime.experts.peer.decode import NetworkStepExchange
from strata_triton.runtime.experts.peer.protocol import lead_routes
from strata_triton.runtime.micro_batches import StepSplitter
from strata_triton.runtime.planner import peers
from strata_triton.runtime.planner.duties import Duty
from strata_triton.runtime.planner.speeds import Network
from strata_triton.runtime.worker import share
from tests.conftest import BEST
from tests.support.batching import recite
from tests.support.cards import CACHED, SMALL, sized, split_short_chunks
from tests.support.graphs import pretend_graphs
from tests.support.internals import calls_of, counters_of, experts_of, plan_of, prefill_then_decode
from tests.support.placement import LAYERS, SPEC, WHOLE, routes_seen, tokens, write_mixed
from tests.support.workers import clients_of, serving_worker, use_every_peer

EXACT = {"precision": "exact", "device": "cpu"}


@pytest.fixture
def expected(mixed):
    with st.load(mixed, **SMALL, **EXACT) as llm:
        return prefill_then_decode(llm, tokens(90), 6)  # the last chunk is a short prefill


def with_room_for(model, size, **options):
    """The size of a worker that holds so many bytes of experts."""
    return int(sized(model, "cpu", "peer", size, **CACHED | options).partition("@")[2])


def test_two_workers_and_a_card_agree_with_one_process(mixed, expected, monkeypatch):
    use_every_peer(monkeypatch)
    pretend_graphs(monkeypatch)
    small = with_room_for(mixed, WHOLE // 8, precision="exact")
    with serving_worker(mixed) as first, serving_worker(mixed, ram=small) as second:
        for options in [{"peers": [first, second, "cpu"]}, {"peer": second, "ram": WHOLE}, {"peer": first}]:
            with st.load(mixed, **CACHED | EXACT | options) as llm:
                assert (prefill_then_decode(llm, tokens(90), 6) - expected).abs().max() < 2e-5, options
                assert all(client.ready.round_trips for client in clients_of(llm) if client.is_remote)
                assert counters_of(llm).file_bytes == 0 < counters_of(llm).peer_rows


@pytest.mark.parametrize("architecture", ["qwen4exp", "gpt-oss"])
def test_micro_batches_over_the_network_match_transformers(architecture, tiny_models, monkeypatch):
    use_every_peer(monkeypatch)
    split_short_chunks(monkeypatch)
    tiny, ids = tiny_models(architecture), tokens(84)
    with serving_worker(tiny.gguf, device=str(BEST)) as address:
        with st.load(tiny.gguf, precision="exact", expert_cache="40KiB", peer=address, context=128) as llm:
            found = prefill_then_decode(llm, ids, 4)
            assert counters_of(llm).peer_rows
    assert (found - tiny.reference(torch.tensor([ids])).logits[0]).abs().max() < 5e-5


def test_the_triton_kernels_send_float16(tmp_path, triton_device, monkeypatch):
    use_every_peer(monkeypatch)
    spec = SPEC._replace(layers=1, moe=(6, 2, 64), gate_up={"IQ4_NL": 1}, down={"Q2_0": 1})
    model, options = write_mixed(tmp_path / "small.gguf", spec=spec), SMALL | {"device": str(triton_device)}
    with st.load(model, **options) as llm:
        expected = prefill_then_decode(llm, tokens(11), 2)
    with serving_worker(model, device=str(triton_device)) as address:
        with st.load(model, expert_cache=50_000, peer=address, **options) as llm:
            found = prefill_then_decode(llm, tokens(11), 2)
            before = clients_of(llm)[0].ready.sent_bytes
            llm.logits(tokens(9))
            assert 0 < clients_of(llm)[0].ready.sent_bytes - before < 9 * (256 * 2 + 64)
    assert (found - expected).norm() < 2e-3 * expected.norm()


def test_only_the_tokens_that_need_it_cross_and_one_row_returns_for_each(mixed, monkeypatch):
    use_every_peer(monkeypatch)
    with serving_worker(mixed, ram=with_room_for(mixed, WHOLE // 8)) as address:
        with st.load(mixed, **CACHED, device="cpu", peer=address, draft=None) as llm, routes_seen(monkeypatch) as seen:
            llm.generate(tokens(40), max_tokens=9, temperature=0)
            held, channel = experts_of(llm).placement.peer, clients_of(llm)[0].ready
    batches = [held[layer, np.reshape(ids, (-1, 3))].any(1) for layer in seen for ids in seen[layer]]
    needing = sum(batch.sum() for batch in batches)
    assert 0 < needing < 0.6 * 48 * LAYERS and channel.round_trips == sum(batch.any() for batch in batches)
    for crossed in (channel.sent_bytes, channel.received_bytes):
        assert needing * 256 * 4 <= crossed < needing * (256 * 4 + 64)


@pytest.mark.parametrize("ram", [3 * WHOLE, 2 * WHOLE], ids=["RAM holds its share", "RAM swaps with its cache"])
def test_a_worker_keeps_its_share_in_tiers_of_its_own(ram, tmp_path, monkeypatch):
    use_every_peer(monkeypatch)
    pretend_graphs(monkeypatch)
    spec = SPEC._replace(layers=3, moe=(64, 3, 64), gate_up={"IQ2_XS": 3}, down={"IQ4_NL": 3})
    model, chunks = (
        write_mixed(tmp_path / "wide.gguf", spec=spec),
        calls_of(monkeypatch, share.CachedShare, "chunk_rows"),
    )
    with st.load(model, **SMALL, **EXACT) as llm:
        expected = prefill_then_decode(llm, tokens(110), 26)
    with serving_worker(model, vram=WHOLE * 22 // 10, ram=ram) as address:
        with st.load(model, **CACHED | EXACT, peer=address, parallel=1) as llm:
            for _ in range(2):
                assert (prefill_then_decode(llm, tokens(110), 26) - expected).abs().max() < 2e-5
            cached = chunks[-1][0].cached
            assert plan_of(llm).peers[0].ram_bytes and cached.store.ram.held.any()
            assert bool(cached.rebalancer) == (ram < 3 * WHOLE) and counters_of(llm).file_bytes == 0


def test_a_worker_that_would_slow_decode_serves_prompts_alone(mixed, expected, monkeypatch, call, caplog):
    monkeypatch.setattr("strata_triton.runtime.experts.peer.channel.Network", lambda *_: Network(0.02, 1e10))
    with serving_worker(mixed) as address:
        with st.load(mixed, **CACHED | EXACT, peers=[address]) as llm:
            assert (prefill_then_decode(llm, tokens(90), 6) - expected).abs().max() < 2e-5
            assert clients_of(llm)[0].ready.round_trips == 2 * LAYERS and "peer" not in llm.info.tiers
        assert re.search(r"takes part in prompts only: it would slow decode, .*round trip takes 20 ms", caplog.text)
        flags = "plan", mixed, "--device", "cpu", "--expert-cache", WHOLE // 4, "--prefill", 40, "--peers", address
        assert re.search(rf"Peer {address} .*\n(  .*\n)+  in prompts only: it would slow", call(*flags)[1])
        (peer,) = json.loads(call(*flags, "--json")[1])["cards"]
        assert peer["network"]["round_trip_s"] == 0.02 and peer["takes_part_in"] == "prompts only"
        assert f"Peer {address} computes nothing: it would slow decode" in call(*flags, "--no-ep-prefill")[1]


@pytest.mark.parametrize(
    ("architecture", "room"), [("qwen4exp", None), ("qwen4exp", 0.3), ("inkling2_loop", 0.3)], ids=str
)
def test_split_steps_overlap_and_give_each_sequence_its_own_bits(architecture, room, tiny_models, monkeypatch):
    """With all its experts on the two sides, or with a cache and the file besides."""
    use_every_peer(monkeypatch)
    pretend_graphs(monkeypatch)
    if room:
        monkeypatch.setattr(peers, "_duties", lambda *_: ([Duty(room, True, True)], False))
    model, texts, events = tiny_models(architecture).gguf, [tokens(20, seed) for seed in range(3)], []
    options = {"device": str(BEST), "expert_cache": "40KiB", "ram": 0, "context": 128, "draft": None, "cpu_share": 0}
    with serving_worker(model, device=str(BEST)) as address, st.load(model, **options, peer=address, parallel=3) as llm:
        llm.watch()
        for name in ("ask", "receive"):
            monkeypatch.setattr(NetworkStepExchange, name, noting(events, name, getattr(NetworkStepExchange, name)))
        found = {}
        for is_split in (False, True):
            monkeypatch.setattr(StepSplitter, "splits", lambda _, answer=is_split: answer)
            events.clear()
            found[is_split] = recite(llm, texts, 12)
            assert ("ask ask" in " ".join(events)) == is_split and bool(plan_of(llm).pools) == bool(room)
    assert all(map(np.array_equal, found[False], found[True]))


def noting(events, name, method):
    return lambda *arguments: events.append(name) or method(*arguments)


@pytest.mark.parametrize("split_seconds", [0.8, 1.2])
def test_steps_go_the_faster_way_and_the_other_is_tried_again(split_seconds):
    splitter, ways = StepSplitter(), []
    for step in range(104):
        ways.append(splitter.splits())
        splitter.note(ways[-1], 60 if step == 50 else split_seconds if ways[-1] else 1)
    assert 3 <= sum(way != (split_seconds < 1) for way in ways[8:]) <= 20 and ways[-1] == (split_seconds < 1)


def test_a_sum_stands_in_for_its_heaviest_route():
    mine = np.array([[True, False, True], [False, True, False], [False, True, True]])
    weights = np.array([[0.1, 0.5, 0.4], [0.9, 0.1, 0], [1, 0, 0]], np.float32)
    leads, relative = lead_routes(mine, weights)
    assert leads.tolist() == [2, 1, 1] and relative.tolist() == [[0.25, 0, 1], [0, 1, 0], [0, 0, 0]]
