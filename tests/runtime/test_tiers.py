"""VRAM, RAM and the file as one hierarchy: what each holds, what is read, and what a cap or a bad disk does."""

import contextlib
import errno
import json
import os
import platform
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import startup
from strata_triton.kernels.slot_table import Serving
from strata_triton.modelfile import reading
from strata_triton.modelfile.reading import OpenFile
from strata_triton.runtime.experts import file, ram
from strata_triton.runtime.experts.read_buffers import ReadBuffers
from strata_triton.runtime.experts.serving import ServingChooser
from strata_triton.support import host
from strata_triton.support.sizes import GIB
from tests.support.cards import SMALL
from tests.support.drafts import forced, rig
from tests.support.graphs import pretend_graphs
from tests.support.internals import (
    Stepper,
    check_slot_table,
    check_tiers,
    counters_of,
    decode_pieces,
    in_ram,
    plan_of,
    prefill_then_decode,
    resident,
    runner_of,
    store_of,
)
from tests.support.placement import LAYERS, SPEC, WHOLE, tokens, write_mixed, write_strp


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """64 experts in each layer, so that a text uses only some."""
    return write_mixed(tmp_path_factory.mktemp("wide") / "wide.gguf", spec=SPEC._replace(moe=(64, 3, 64)))


def talk(llm, words, steps=60):
    """Decode a text of a few words. Return the bytes that this has read from the file."""
    stepper, before = Stepper(llm), counters_of(llm).file_bytes
    stepper.prefill(words[:1])
    for step in range(steps):
        stepper.decode(words[step % len(words)])
    return counters_of(llm).file_bytes - before


@pytest.mark.parametrize("slots", [0.1, 0.3, 0.5, 0.75, 0.95])
def test_slots_and_ram_with_a_quarter_to_spare_never_read_the_file(slots, mixed):
    ids = tokens(100)
    with st.load(mixed, **SMALL) as llm:
        expected = forced(llm, ids, 50)
    with st.load(mixed, expert_cache=int(slots * WHOLE), ram=int((1.25 - slots) * WHOLE), **SMALL) as llm:
        at_first = resident(llm)
        assert np.array_equal(forced(rig(llm, ids, wrong=0.3), ids, 50), expected)
        for seed in range(3):
            llm.generate(tokens((5, 30, 90)[seed], seed), max_tokens=30, seed=seed)
        assert counters_of(llm).file_bytes == 0 == plan_of(llm).file_experts and resident(llm) != at_first
        check_tiers(llm)


def test_both_tiers_follow_the_conversation_and_hold_different_experts(wide):
    with st.load(wide, expert_cache=WHOLE // 3, ram=WHOLE * 3 // 2, draft=None, **SMALL) as llm:
        for words in (tokens(8, seed=1), tokens(8, seed=2)):
            assert talk(llm, words) > 0 and counters_of(llm).expert_misses > 0
            talk(llm, words), talk(llm, words)
            before = counters_of(llm).expert_misses
            assert talk(llm, words) == 0 and counters_of(llm).expert_misses > before, "its misses are in RAM"
            assert len(resident(llm) & in_ram(llm)) <= 2 * sum(plan_of(llm).margins)
            check_tiers(llm)


def test_a_prompt_keeps_what_it_reads_and_flushes_neither_tier(wide):
    with st.load(wide, expert_cache=WHOLE // 2, ram=WHOLE * 2, draft=None, **SMALL) as llm:
        prompt = tokens(10, seed=3) * 4
        llm.logits(prompt)
        first = counters_of(llm).file_bytes
        llm.logits(prompt)
        assert counters_of(llm).file_bytes - first < first / 4
        words = tokens(6, seed=1)
        talk(llm, words)
        before, used = resident(llm), recently_used(llm)
        for seed in range(4):
            llm.logits(tokens(40, seed))
        assert resident(llm) == before and used <= resident(llm) | in_ram(llm) and used - before
        check_tiers(llm)


def recently_used(llm):
    heats = runner_of(llm).experts.cached.cache.snapshot().heats
    return set(map(tuple, np.argwhere(heats >= 1 << 24).tolist()))


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen4exp"])
def test_a_step_is_one_graph_and_is_repeated_if_it_meets_a_cold_expert(architecture, tiny_models, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    model, ids = tiny_models(architecture).gguf, tokens(60)
    with st.load(model, **SMALL) as llm:
        expected, whole = forced(llm, ids, 10), plan_of(llm).expert_bytes
    monkeypatch.setattr(ServingChooser, "choose", lambda chooser, barred: Serving.KERNELS)
    with st.load(model, expert_cache=whole // 2, ram=whole // 2, **SMALL) as llm:
        repeats = []
        for step in [runner_of(llm).decode_steps[rows] for rows in (1, 2, 3, 4)]:
            graph = step.graphs[Serving.HOST]
            assert step.graphs[Serving.KERNELS].pieces == 1 < graph.pieces
            graph.run = lambda run=graph.run: repeats.append(run())
        assert np.array_equal(forced(rig(llm, ids, wrong=0.3), ids, 10), expected)
        assert repeats and counters_of(llm).expert_misses < counters_of(llm).routes and "eagerly" not in caplog.text
        check_slot_table(llm)


@pytest.mark.parametrize("fits_a_buffer", [True, False])
def test_a_layer_is_launched_before_its_cold_misses_are_known(fits_a_buffer, mixed, monkeypatch, caplog):
    pretend_graphs(monkeypatch)
    ids = tokens(40)
    with st.load(mixed, **SMALL) as llm:
        expected = forced(llm, ids, 10)
    monkeypatch.setattr(ServingChooser, "choose", lambda chooser, barred: Serving.HOST)
    if not fits_a_buffer:
        monkeypatch.setattr(ReadBuffers, "fill", lambda *arguments: None)
    with st.load(mixed, expert_cache=WHOLE // 8, ram=WHOLE // 2, **SMALL) as llm:
        assert np.array_equal(forced(llm, ids, 10), expected) and counters_of(llm).file_bytes
        assert decode_pieces(llm) == 1 + 2 * LAYERS and "eagerly" not in caplog.text


def test_the_draft_heads_experts_get_their_part_of_every_tier(headed_models, tmp_path):
    model = headed_models("qwen35moe").gguf
    with st.load(model, **SMALL) as llm:
        needs, whole = plan_of(llm).needs, plan_of(llm).expert_bytes
    pairs = [(layer, expert) for layer in range(needs.model_layers) for expert in range(needs.config.experts)]
    profile = write_strp(tmp_path / "all", pairs, needs.model_layers, needs.config.experts)
    with st.load(model, expert_cache=whole // 3, ram=whole // 2, expert_profile=profile, draft="mtp", **SMALL) as llm:
        for _ in range(2):
            held = [layer for layer, _ in resident(llm) | in_ram(llm)]
            assert held.count(needs.model_layers) >= needs.config.experts // 2
            assert llm.generate(tokens(30), max_tokens=40, seed=0).stats.drafted


def test_ram_beyond_a_refusal_to_pin_still_holds_experts(mixed, monkeypatch, caplog):
    with st.load(mixed, **SMALL) as llm:
        expected = prefill_then_decode(llm, tokens(70), 30)
    lock, add = devices.HostPages.lock, ram.RamTier._add

    def refusing(tier, piece, source, pinned):
        with monkeypatch.context() as patch:
            patch.setattr(
                devices.HostPages, "lock", mock.Mock(side_effect=RuntimeError) if tier.held.sum() > 12 else lock
            )
            add(tier, piece, source, pinned)

    monkeypatch.setattr(ram, "_PIECE_BYTES", WHOLE // 7)
    monkeypatch.setattr(ram.RamTier, "_add", refusing)
    monkeypatch.setattr(startup, "reads_host_memory", lambda *_: True)
    for size in (WHOLE * 2, WHOLE * 9 // 10):
        with st.load(mixed, expert_cache=WHOLE // 2, ram=size, **SMALL) as llm:
            assert torch.equal(prefill_then_decode(llm, tokens(70), 30), expected) and counters_of(llm).file_bytes == 0
            assert 12 < store_of(llm).ram.is_pinned.sum() < len(in_ram(llm)) / 2
            check_tiers(llm)
    assert "pinning failed after" in caplog.text


@pytest.mark.parametrize(
    ("system", "release", "cap"), [("Windows", "11", 32 * GIB), ("Linux", "6.6-microsoft-standard-WSL2", GIB)]
)
def test_the_plan_knows_the_cap_on_pinning_and_puts_buffers_first(system, release, cap, hollow, call, monkeypatch):
    flags = "plan", hollow("flash-next").paths[0], "--device", "xpu:7", "--vram", "12GiB", "--ram", "50GiB"
    free = json.loads(call(*flags, "--json")[1])
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: mock.Mock(available=60 * GIB, total=64 * GIB))
    report = json.loads(call(*flags, "--json")[1])
    parts = report["ram"]
    assert (free["pin_limit"], free["pageable_experts"], report["pin_limit"]) == (None, 0, cap)
    assert parts["pinned_experts"] + parts["pageable_experts"] == free["ram"]["pinned_experts"]
    buffers = report["ram_bytes"] - free["ram"]["pinned_experts"] - parts["prefix_cache"]
    assert parts["pinned_experts"] == pytest.approx(max(cap - buffers, 0), abs=3 << 20) and not report["file_experts"]
    assert "pageable experts" in call(*flags)[1]


def test_direct_reads_give_the_files_bytes(tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(100_001)
    (path := tmp_path / "bytes").write_bytes(data)
    monkeypatch.setattr(reading, "DIRECT_BYTES", 3 * 4096)
    if not (opened := OpenFile(path)).has_direct_reads:
        pytest.skip("this file system has no direct reads")
    for offset, sizes in [(0, [4096]), (32, [5, 30_000, 1]), (4095, [2]), (60_001, [20_000, 20_000])]:
        buffers = [bytearray(size) for size in sizes]
        opened.read_into(offset, list(map(memoryview, buffers)), direct=True)
        assert b"".join(buffers) == data[offset : offset + sum(sizes)]
    with pytest.raises(st.StrataError, match="has shrunk"):
        opened.read_into(100_000, [memoryview(bytearray(2))], direct=True)


@pytest.mark.parametrize("slow", [False, True], ids=["cached", "direct"])
def test_the_faster_kind_of_read_is_chosen(slow, mixed, monkeypatch):
    with st.load(mixed, **SMALL) as llm:
        expected = llm.logits(tokens(30))
    if not OpenFile(mixed).has_direct_reads:
        pytest.skip("this file system has no direct reads")
    now, read = [0.0], OpenFile.read_into

    def timed(opened, offset, buffers, direct=False):
        now[0] += 5 if direct == slow else 1
        read(opened, offset, buffers, direct)

    monkeypatch.setattr(file, "LONGEST_READ", 20_000)
    monkeypatch.setattr(file, "time", mock.Mock(perf_counter=lambda: now[0]))
    monkeypatch.setattr(OpenFile, "read_into", timed)
    with st.load(mixed, expert_cache=WHOLE // 4, ram=WHOLE // 4, **SMALL) as llm:
        assert store_of(llm).file.is_direct != slow and torch.equal(llm.logits(tokens(30)), expected)


def test_what_ram_holds_leaves_the_page_cache(mixed, monkeypatch):
    cached, read = np.zeros(mixed.stat().st_size, bool), OpenFile.read_into

    def reading_through_the_cache(opened, offset, buffers, direct=False):
        cached[offset : offset + sum(map(len, buffers))] = True
        read(opened, offset, buffers)

    monkeypatch.setattr(OpenFile, "read_into", reading_through_the_cache)
    monkeypatch.setattr(
        OpenFile, "drop_cached", lambda opened, offset, size: cached[offset : offset + size].fill(False)
    )
    with st.load(mixed, expert_cache=WHOLE // 4, ram=WHOLE // 2, **SMALL) as llm:
        llm.generate(tokens(30), max_tokens=40, seed=0)
        for layer, expert in in_ram(llm):
            for tensor in runner_of(llm).model.moe_layers[layer].experts:
                assert not cached[tensor.offset + expert * tensor.data.strides[0] :][: tensor.data[0].size].any()
        assert cached.sum() > WHOLE // 20


@pytest.mark.parametrize("fault", ["failing", "changed"])
def test_a_bad_disk_is_an_error_and_leaves_no_wrong_bytes_in_any_tier(fault, mixed, tmp_path, monkeypatch):
    model, ids, whole = shutil.copy(mixed, tmp_path), tokens(70), mixed.read_bytes()
    other, real = write_mixed(tmp_path / "other.gguf", seed=1).read_bytes(), OpenFile._read_some
    with st.load(mixed, **SMALL) as llm:
        expected = prefill_then_decode(llm, ids, 40)

    def read(opened, offset, buffers):
        if next(countdown, None) is None and len(buffers[0]) > 256:
            if fault == "failing":
                raise OSError(errno.EIO, "I/O error")
            overwrite(other)
        return real(opened, offset, buffers)

    def overwrite(data):
        with open(model, "r+b") as target:  # noqa: PTH123
            target.write(data)

    with st.load(model, expert_cache=WHOLE // 4, ram=WHOLE // 3, **SMALL) as llm:
        for reads in (0, 20, 70, 110):
            countdown = iter(range(reads))
            with monkeypatch.context() as patch, pytest.raises(st.StrataError, match=r"I/O error|overwritten"):
                patch.setattr(OpenFile, "_read_some", read)
                prefill_then_decode(llm, ids, 40)
            with contextlib.suppress(st.StrataError):
                llm.logits([1])  # it waits for the reads that are left
            overwrite(whole)
            assert torch.equal(prefill_then_decode(llm, ids, 40), expected)
            check_tiers(llm)


def test_the_next_start_uses_what_this_one_has_learned(wide, learning, tmp_path, call):
    options, words = SMALL | {"expert_cache": WHOLE // 2, "ram": WHOLE * 2, "draft": None}, tokens(8, seed=1)
    flags = "--expert-cache", WHOLE // 2, "--ram", 2 * WHOLE, "--prompt", 16, "--decode", 2, "--settle", 0, "--json"
    assert call("bench", wide, *flags)[0] == 0 and not learning.exists()
    with st.load(wide, **options) as llm:
        unlearned, first = resident(llm), talk(llm, words)
    (kept,) = learning.iterdir()
    with st.load(wide, **options) as llm:
        assert first > 0 == talk(llm, words)
    content = kept.read_bytes()
    with st.load(wide, **options, expert_profile=write_strp(tmp_path / "none", [], LAYERS, 64)) as llm:
        assert resident(llm) == unlearned and talk(llm, words) > first / 2
    with mock.patch("strata_triton.runtime.experts.profile.read_small", side_effect=AssertionError):
        assert call("bench", wide, *flags)[0] == 0
    assert kept.read_bytes() == content
    with st.load(wide, **options, expert_profile=kept) as llm:  # it is a profile like any other
        assert resident(llm) != unlearned


@pytest.mark.parametrize("uses", [None, "x", [[1]], [[-1] * 16], [[float("nan")] * 16], [[10**400] * 16], [{}], b"cut"])
def test_a_damaged_learned_profile_is_replaced(uses, mixed, learning, caplog):
    st.generate(mixed, tokens(20), max_tokens=3, expert_cache=WHOLE // 2, **SMALL)
    (kept,) = learning.iterdir()
    kept.write_text(
        kept.read_text()[:50] if uses == b"cut" else json.dumps(json.loads(kept.read_text()) | {"uses": uses})
    )
    for _ in range(2):
        st.generate(mixed, tokens(20), max_tokens=3, expert_cache=WHOLE // 2, **SMALL)
    assert caplog.text.count("is not used, and will be replaced") == 1


def test_a_full_disk_costs_only_the_learned_profile(mixed, learning, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert st.generate(mixed, tokens(20), max_tokens=3, expert_cache=WHOLE // 2, **SMALL).tokens
    assert "No space left" in caplog.text and not list(learning.iterdir())
