"""Cards of this machine that compute their own experts."""

import gc
import json
import logging
import re
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels.scaled import Results
from strata_triton.models.layers.attention import Attention
from strata_triton.runtime import micro_batches
from strata_triton.runtime.experts import transport
from strata_triton.runtime.experts.peer.mailbox import Mailbox
from strata_triton.runtime.experts.peer.prefill import PeerPrefill
from strata_triton.runtime.experts.peer.shared_exchange import SharedExchange
from strata_triton.runtime.worker.steps import StepService
from tests.conftest import BEST
from tests.support.cards import CACHED, SMALL, sized, split_short_chunks
from tests.support.graphs import pretend_graphs
from tests.support.internals import (
    Stepper,
    calls_of,
    counters_of,
    cpu_executor,
    decode_pieces,
    experts_of,
    held_slots,
    plan_of,
    prefill_then_decode,
    runner_of,
)
from tests.support.placement import (
    LAYERS,
    SPEC,
    USED,
    WHOLE,
    expert_sizes,
    interrupted_at,
    routes_seen,
    tokens,
    write_mixed,
)

ONE = max(expert_sizes()) * 11 // 10
WHOLE_PEER = f"{BEST}@2GiB"


@pytest.fixture
def peer(mixed):
    return lambda size, **options: sized(mixed, BEST, "peer", size, **CACHED | options)


@pytest.fixture
def step_services(monkeypatch):
    """Those of the workers that are threads."""
    made, warm_up = [], StepService.warm_up
    monkeypatch.setattr(StepService, "warm_up", lambda service: made.append(service) or warm_up(service))
    return made


def alone(model, ids, steps, **options):
    with st.load(model, **SMALL | options) as llm:
        return prefill_then_decode(llm, ids, steps)


@pytest.mark.parametrize("direct", [True, False])
def test_every_share_gives_the_same_bits(direct, mixed, peer, monkeypatch, caplog):
    monkeypatch.setattr(transport, "STAGED_BYTES", 10_000)
    expected = alone(mixed, tokens(90), 6)  # the last chunk is a short prefill
    for options in [
        {"peer": peer(ONE)},
        {"peer": peer(WHOLE // 3), "ram": WHOLE},
        {"peer": peer(WHOLE // 3), "ram": WHOLE // 5, "helpers": [f"cpu@{WHOLE // 5}"]},
        {"peer": peer(WHOLE // 3, ep_prefill=False), "ram": WHOLE, "ep_prefill": False},
        {"peer": peer(WHOLE * 9 // 10), "expert_cache": ONE},
        {"peer": WHOLE_PEER},
        {"peer": WHOLE_PEER, "expert_cache": ONE},
        {"peers": [peer(WHOLE // 5), peer(WHOLE // 4)], "ram": WHOLE // 5},
        {"peer": peer(WHOLE // 9), "peers": [WHOLE_PEER] * 2},
    ]:
        with st.load(mixed, **CACHED | options, direct_copies=direct) as llm:
            for _ in range(2):
                assert torch.equal(prefill_then_decode(llm, tokens(90), 6), expected), options
            assert counters_of(llm).peer_rows > 0 and all(sum(peer.experts) for peer in plan_of(llm).peers)
    assert "slower" not in caplog.text


def test_memory_that_cannot_be_pinned_is_mirrored_and_an_idle_worker_is_woken(mixed, monkeypatch):
    """Intel's driver pins no shared memory."""
    pretend_graphs(monkeypatch)
    monkeypatch.setattr(devices.SharedBuffer, "is_pinned", property(lambda _: False, lambda *_: None))
    monkeypatch.setattr("strata_triton.runtime.experts.peer.mailbox._IDLE_SECONDS", 0)
    with st.load(mixed, **CACHED, peer=WHOLE_PEER, direct_copies=False) as llm:
        assert torch.equal(prefill_then_decode(llm, tokens(50), 6), alone(mixed, tokens(50), 6))
        assert counters_of(llm).file_bytes == 0


def test_a_peer_may_have_no_route_in_a_chunk(mixed, peer):
    with st.load(mixed, **CACHED, peer=peer(ONE), direct_copies=False) as llm, st.load(mixed, **SMALL) as other:
        assert all(torch.equal(llm.logits([token] * 9), other.logits([token] * 9)) for token in range(3))


@pytest.mark.parametrize("path", ["xmx", "xmx-staged", "onemkl"])
def test_the_triton_kernels_give_the_same_bits(path, tmp_path, triton_device, monkeypatch):
    spec = SPEC._replace(layers=1, moe=(6, 2, 64), gate_up={"IQ4_NL": 1}, down={"Q2_0": 1})
    model, ids = write_mixed(tmp_path / "small.gguf", spec=spec), tokens(11)
    options = {"device": str(triton_device), "prompt_path": path}
    expected = alone(model, ids, 2, **options)
    with st.load(model, expert_cache=50_000, peer=f"{triton_device}@2GiB", **SMALL, **options) as llm:
        sent = calls_of(monkeypatch, type(experts_of(llm).peers.exchanges[0]), "dispatch")
        found = prefill_then_decode(llm, ids, 2)
    assert torch.equal(found, expected) if path != "onemkl" else torch.allclose(found, expected, atol=2e-3)
    assert sent[0][-1].cast.values.nbytes == 9 * 256 * 2, "the activations cross in float16"


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe", "qwen35moe", "qwen4exp"])
def test_each_architecture_matches_transformers_in_micro_batches(architecture, tiny_models, monkeypatch):
    split_short_chunks(monkeypatch)
    tiny, ids = tiny_models(architecture), tokens(84)
    with st.load(tiny.gguf, precision="exact", expert_cache="40KiB", peer=WHOLE_PEER, context=128) as llm:
        submitted = calls_of(monkeypatch, PeerPrefill, "submit")
        found = prefill_then_decode(llm, ids, 4)
    assert [len(routes.x) for *_, routes, _ in submitted[:4]] == [32, 48, 32, 48]
    assert (found - tiny.reference(torch.tensor([ids])).logits[0]).abs().max() < 5e-5


def test_a_peer_is_asked_while_the_host_launches_the_other_micro_batch(tiny_models, monkeypatch):
    """The card finishes a micro-batch's router only once the host has gone on to the other one's attention."""
    split_short_chunks(monkeypatch)
    with st.load(tiny_models("qwen3moe").gguf, expert_cache="40KiB", peer=WHOLE_PEER, context=128) as llm:
        events, post, dispatch, attend = [], Mailbox.post, SharedExchange.dispatch, Attention.forward

        def late(exchange, work):
            flight, at = dispatch(exchange, work), len(events)
            flight.sent.synchronize()
            if work.question.first == 0:
                flight.sent = SimpleNamespace(is_passed=lambda: "attention" in events[at:], synchronize=tuple)
            events.append("sent")
            return flight

        monkeypatch.setattr(SharedExchange, "dispatch", late)
        monkeypatch.setattr(Attention, "forward", lambda *given: events.append("attention") or attend(*given))
        monkeypatch.setattr(Mailbox, "post", lambda *given: events.append("asked") or post(*given))
        llm.logits(tokens(80))
    assert events[:5] == ["attention", "sent", "attention", "asked", "sent"]


def test_micro_batches_give_the_whole_chunks_bits(headed_models, triton_device, monkeypatch):
    """With sparse attention, a draft head, and a checkpoint that shifts the delta rule's own chunks."""
    split_short_chunks(monkeypatch)
    model, results = headed_models("qwen4exp").gguf, []
    for options in ({}, {"peer": f"{triton_device}@2GiB"}):
        with st.load(model, device=str(triton_device), context=1024, expert_cache="30KiB", ram=0, **options) as llm:
            logits = (stepper := Stepper(llm)).prefill(tokens(60), 11)
            results.append([torch.tensor(logits), stepper.sequence.memory.state.clone()])
            assert bool(counters_of(llm).peer_rows) == bool(options)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("length", "snapshots", "expected"),
    [(40, [], None), (627, [], 320), (2441, [1024, 2048], 1216), (1000, [475], 507), (1000, [485], 517)],
)
def test_the_split_keeps_the_delta_rules_chunks(length, snapshots, expected):
    assert micro_batches.split_point(length, snapshots) == expected


@pytest.mark.parametrize(
    ("card_ms_per_token", "peer_ms_per_token", "expected"),
    [
        (1, 0, "whole cut cut cut cut cut cut"),
        (0.07, 0, "whole cut cut whole whole whole cut"),
        (0.07, 0.08, "whole cut cut cut cut cut cut"),
    ],
)
def test_a_chunk_is_split_only_while_that_costs_no_time(card_ms_per_token, peer_ms_per_token, expected, monkeypatch):
    """A piece takes the host 100 ms to launch."""
    clock, splitter = [0.0], micro_batches.ChunkSplitter(True)
    monkeypatch.setattr(micro_batches, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(micro_batches, "split", lambda *_: ["first", "second"])

    def read(length):
        with splitter.running(SimpleNamespace(first=0, end=length)) as pieces:
            splitter.peer_seconds["a peer"] = length * peer_ms_per_token
            clock[0] += (launching := 100 * max(len(pieces), 1))
            with splitter.counted_as("copying experts"):
                clock[0] += 1000
                with splitter.counted_as("waiting"):
                    clock[0] += max(length * card_ms_per_token - launching, 0)
        return "cut" if pieces else "whole"

    assert [read(length) for length in (512, 4096, 2441, 2441, 627, 4096, 4096)] == expected.split()


def test_missing_experts_cross_once_for_both_micro_batches(mixed, peer, monkeypatch):
    options, read = CACHED | {"prefill": 100, "peer": peer(WHOLE // 4, prefill=100)}, []
    for cut in (False, True):
        if cut:
            split_short_chunks(monkeypatch)
        with st.load(mixed, **options) as llm:
            read.append(llm.generate(tokens(100), max_tokens=1).stats.file_bytes)
    assert read[0] == read[1] > 0


def test_its_rows_are_counted_and_its_experts_never_read(mixed, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "strata_triton")
    with st.load(mixed, **CACHED, device="cpu", peer="cpu", draft=None) as llm, routes_seen(monkeypatch) as seen:
        stats, held = llm.generate(tokens(43), max_tokens=5, temperature=0).stats, experts_of(llm).placement.peer
    assert stats.peer_rows == sum(held[layer, routes].sum() for layer, chunks in seen.items() for routes in chunks) > 0
    assert (stats.file_bytes, stats.expert_misses, stats.expert_hits) == (0, 0, 47 * LAYERS * USED)
    assert re.search(rf"peer cpu computes {held.sum()} experts .* exchange buffers of [\d.]+ KiB", caplog.text)


@pytest.mark.parametrize("length", [1, 20, 41])
def test_the_switch_leaves_it_out_of_prompts_altogether(length, mixed, monkeypatch):
    monkeypatch.setenv("STRATA_EP_PREFILL", "0")
    with st.load(mixed, **CACHED, peer=WHOLE_PEER) as llm:
        first = llm.generate(tokens(length), max_tokens=1).stats
        assert first.peer_rows == 0 < first.file_bytes
        assert llm.generate(tokens(length, seed=1), max_tokens=2, temperature=0).stats.peer_rows > 0
    with st.load(mixed, **CACHED, peer=WHOLE_PEER, ep_prefill=True) as llm:
        assert llm.generate(tokens(length), max_tokens=1).stats.file_bytes == 0


def test_drafts_a_cpu_share_and_a_profile_work_beside_it(mixed, peer, tmp_path):
    prompt, exact = tokens(12) * 3, {"precision": "exact", "draft": "ngram"}
    expected = st.generate(mixed, prompt, temperature=0, max_tokens=12, **SMALL, **exact)
    steps, card = alone(mixed, tokens(30), 9, **exact), peer(WHOLE // 3, **exact)
    for ram, profile in [(WHOLE // 4, {}), (WHOLE, {"expert_profile": tmp_path / "hot"})]:
        options = CACHED | exact | profile | {"ram": ram, "cpu_share": 0.5, "save_expert_profile": tmp_path / "hot"}
        with st.load(mixed, **options, peer=card) as llm:
            found = llm.generate(prompt, temperature=0, max_tokens=12)
            assert found.tokens == expected.tokens and found.stats.drafted == expected.stats.drafted
            assert (prefill_then_decode(llm, tokens(30), 9) - steps).abs().max() < 1e-4 and cpu_executor(llm)


def test_graphs_break_around_the_exchange(mixed, step_services, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    expected = alone(mixed, tokens(24), 4)
    with st.load(mixed, **CACHED, peer=WHOLE_PEER, draft=None) as llm:
        assert runner_of(llm).prefill_graphs.padded_length(20) == 32
        assert torch.equal(prefill_then_decode(llm, tokens(24), 4), expected)
        assert decode_pieces(llm) == 2 * LAYERS + 1
        for service in step_services:
            assert sum(graph.pieces for graph in service.graphs.values()) == LAYERS * plan_of(llm).decode_rows
    assert "eagerly" not in caplog.text


@pytest.mark.skipif(BEST.type != "cpu", reason="the worker must be a thread")
def test_a_wrong_graph_of_the_peers_is_not_used(mixed, step_services, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    expected, answers = alone(mixed, tokens(12), 2), iter([b"replayed", b"eager"])
    monkeypatch.setattr(StepService, "_trial", lambda *_: next(answers))
    with st.load(mixed, **CACHED, peer=WHOLE_PEER) as llm:
        assert torch.equal(prefill_then_decode(llm, tokens(12), 2), expected)
    assert not any(graph.pieces for graph in step_services[0].graphs.values())
    assert "peer cpu: decoding on cpu runs eagerly" in caplog.text


@pytest.mark.parametrize("spans", [(64, 128), (128, 32), (0, 0)])
def test_rows_from_a_card_with_other_tiles_keep_their_values(spans):
    local, foreign = (Results.empty(rows, 200, span, "cpu") for rows, span in zip((6, 2), spans, strict=True))
    for tensor in (*local[:2], *foreign[:2]):
        if tensor is not None:
            tensor.copy_(torch.from_numpy(np.random.default_rng(len(tensor)).random(tensor.shape)))
    expected, routes = local.take(torch.arange(6)), torch.tensor([4, 1])
    expected[routes] = foreign.take(torch.arange(2))
    assert torch.equal(local.with_rows(routes, foreign).take(torch.arange(6)), expected)


@pytest.mark.parametrize("fault", ["raises", "changes the bytes"])
def test_direct_copies_that_fail_their_test_are_not_used(fault, mixed, monkeypatch, caplog):
    def faulty(cls, size, device, on_card=devices.SharedBuffer.on_card):
        if fault == "raises":
            raise RuntimeError("peer access is not supported")
        buffer = on_card(size, device)
        buffer.handle = (kept.append(on_card(size, device)) or kept[-1]).handle
        return buffer

    kept, expected = [], alone(mixed, tokens(30), 2)
    monkeypatch.setattr(devices.SharedBuffer, "on_card", classmethod(faulty))
    with st.load(mixed, **CACHED, peer=WHOLE_PEER) as llm:
        assert not experts_of(llm).peers.exchanges[0].is_direct
        assert torch.equal(prefill_then_decode(llm, tokens(30), 2), expected)
    assert "fail their test" in caplog.text


def test_an_interrupt_at_any_line_spoils_nothing(mixed, peer, monkeypatch):
    split_short_chunks(monkeypatch)
    with st.load(mixed, **CACHED | {"prefill": 50}, peer=peer(WHOLE // 2, prefill=50), direct_copies=False) as llm:
        before = prefill_then_decode(llm, tokens(46), 2)
        for line in range(1, 4000, 131):
            with interrupted_at(line):
                prefill_then_decode(llm, tokens(46, seed=line), 2)
            assert torch.equal(prefill_then_decode(llm, tokens(46), 2), before), line


def test_timing_shows_both_cards_and_writes_a_trace(mixed, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STRATA_PREFILL_TRACE", str(tmp_path / "trace.json"))
    with st.load(mixed, **CACHED, peer=WHOLE_PEER, direct_copies=False) as llm:
        capsys.readouterr()
        llm.logits(tokens(30))
    main, *others = capsys.readouterr().err.splitlines()
    assert main.startswith("prefill of 30 tokens at 0") and "wait for the peer" in main
    assert len(others) == 3 and re.match(r"  peer \S+: experts [\d.]+, idle [\d.]+$", others[1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    works = [event for event in events if event["ph"] == "X" and event["tid"] == lanes[f"peer {BEST}"]]
    waits = [event for event in events if event["name"] == "wait for the peer"]
    assert len(lanes) == 4 and len(works) == LAYERS
    assert all(0 < work["ts"] <= wait["ts"] + wait["dur"] for work, wait in zip(works, waits, strict=True))


@pytest.mark.parametrize(
    ("name", "message"), [("model", "not a trace"), ("none/trace", "cannot write"), ("", "cannot")]
)
def test_a_trace_replaces_nothing_else(name, message, mixed, tmp_path):
    (tmp_path / "model").write_bytes(b"GGUF")
    with pytest.raises(st.StrataError, match=message):
        st.load(mixed, prefill_trace=tmp_path / name)
    assert (tmp_path / "model").read_bytes() == b"GGUF"


def test_closing_frees_the_main_card_at_once(mixed):
    llm = st.load(mixed, **CACHED, peer=WHOLE_PEER)
    llm.generate(tokens(20), max_tokens=3)
    owned = [weakref.ref(held_slots(llm)), weakref.ref(experts_of(llm).peers.exchanges[0].buffer)]
    gc.disable()
    try:
        llm.close()
        assert not any(reference() is not None for reference in owned)
    finally:
        gc.enable()
