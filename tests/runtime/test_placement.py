"""Models whose experts go through the cache: the same results, true counts, and errors for a bad file."""

import errno
import gc
import os
import shutil
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels import startup
from strata_triton.modelfile import open_model
from strata_triton.modelfile.reading import OpenFile
from strata_triton.models import read_model
from strata_triton.models.inputs import InputReader, Tokens
from strata_triton.runtime.experts import prefill
from strata_triton.runtime.experts.decode import CachedDecode
from tests.support.cards import SMALL
from tests.support.internals import (
    cache_of,
    counters_of,
    pinned_pages,
    plan_of,
    prefill_then_decode,
    resident,
    slabs_of,
    store_of,
)
from tests.support.placement import EXPERTS, LAYERS, SPEC, USED, WHOLE, expert_sizes, routes_seen, tokens, write_mixed

ONE = max(expert_sizes()) * 11 // 10


def greedy(llm, ids, count):
    return llm.generate(ids, temperature=0, max_tokens=count)


@pytest.mark.parametrize("short_read", [0, 100])
def test_every_cache_size_and_source_gives_the_same_bits(short_read, mixed, caplog):
    ids, options = tokens(90), SMALL | {"short_read": short_read}  # the last chunk is a short prefill
    with st.load(mixed, **options) as llm:
        expected = prefill_then_decode(llm, ids, 6)
    for size in (ONE, 5 * ONE, WHOLE // 2, WHOLE - 1):
        for ram in (0, WHOLE * 6 // 10, 2 * WHOLE):
            with st.load(mixed, expert_cache=size, ram=ram, **options) as llm:
                assert all(store_of(llm).fetched_by_kernel) == (ram > WHOLE)
                assert torch.equal(prefill_then_decode(llm, ids, 6), expected), (size, ram)
                assert torch.equal(prefill_then_decode(llm, ids, 6), expected), (size, ram)
    assert "slower" not in caplog.text


@pytest.mark.parametrize("path", ["xmx", "xmx-staged", "onemkl"])
def test_the_triton_kernels_give_the_same_bits(path, tmp_path, triton_device):
    spec = SPEC._replace(layers=2, moe=(6, 2, 64), gate_up={"Q8_0": 1, "IQ4_NL": 1}, down={"Q2_0": 2})
    model, ids = write_mixed(tmp_path / "small.gguf", spec=spec), tokens(11)
    options = SMALL | {"device": str(triton_device), "prompt_path": path}
    with st.load(model, **options) as llm:
        expected = prefill_then_decode(llm, ids, 2)
    with st.load(model, expert_cache=140_000, ram=250_000, **options) as llm:  # one layer is pinned
        found = prefill_then_decode(llm, ids, 2)
    assert torch.equal(found, expected) if path != "onemkl" else torch.allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe", "qwen35moe", "qwen4exp"])
def test_each_architecture_matches_transformers(architecture, tiny_models):
    tiny, ids = tiny_models(architecture), tokens(50)
    with st.load(tiny.gguf, precision="exact", expert_cache="40KiB", **SMALL) as llm:
        found = prefill_then_decode(llm, ids, 4)
        assert counters_of(llm).expert_misses > 0
    assert (found - tiny.reference(torch.tensor([ids])).logits[0]).abs().max() < 5e-5


def test_the_host_serves_pinned_experts_that_kernels_cannot_read(mixed, monkeypatch):
    results = []
    for readable in (True, False):
        monkeypatch.setattr(startup, "reads_host_memory", lambda *_, answer=readable: answer)
        with st.load(mixed, expert_cache=WHOLE // 4, resident_experts=True, **SMALL) as llm:
            assert all(store_of(llm).fetched_by_kernel) == readable
            results.append((prefill_then_decode(llm, tokens(40), 20), counters_of(llm), resident(llm)))
    assert torch.equal(results[0][0], results[1][0]) and results[0][1:] == results[1][1:]


def test_the_counts_are_true(mixed, monkeypatch):
    """Against the routes and the reads themselves, and a cache that has room for all that it meets."""
    read, real = [], OpenFile.read_into
    with st.load(mixed, device="cpu", expert_cache=WHOLE - 1, **SMALL) as llm, routes_seen(monkeypatch) as seen:
        monkeypatch.setattr(OpenFile, "read_into", lambda *given: (read.extend(map(len, given[2])), real(*given)))
        stats = greedy(llm, tokens(10), 4).stats
        misses = size = 0
        for layer, chunks in seen.items():
            for index, routes in enumerate(chunks):
                new = [expert for expert in routes if not any(expert in chunk for chunk in chunks[:index])]
                misses, size = misses + len(new), size + len(set(new)) * expert_sizes()[layer]
        assert (stats.expert_misses, stats.file_bytes, sum(read)) == (misses, size, size) and size < WHOLE
        assert stats.expert_hits == 13 * LAYERS * USED - misses
        llm.logits([1])
        again = greedy(llm, tokens(10), 4).stats
        assert again.expert_hits == 3 * LAYERS * USED and again.expert_misses == again.file_bytes == 0


def test_resident_and_pinned_experts_read_no_file(mixed):
    with st.load(mixed, **SMALL) as llm:
        stats = greedy(llm, tokens(20), 3).stats
        assert (stats.expert_hits, stats.expert_misses, stats.file_bytes) == (22 * LAYERS * USED, 0, 0)
    with st.load(mixed, expert_cache=WHOLE // 4, ram="1GiB", **SMALL) as llm:
        stats = greedy(llm, tokens(20), 3).stats
        assert stats.expert_hits + stats.expert_misses == 22 * LAYERS * USED
        assert stats.expert_misses > 0 == stats.file_bytes


def test_interleaved_requests_count_their_own(mixed):
    with st.load(mixed, expert_cache=WHOLE // 4, ram=0, **SMALL) as llm:
        before, streams = counters_of(llm), [llm.stream(tokens(12, seed), max_tokens=4) for seed in (1, 2)]
        *_, last = zip(*streams, strict=True)
        assert sum(chunk.stats.file_bytes for chunk in last) == counters_of(llm).file_bytes - before.file_bytes


def test_a_prompt_leaves_decodes_experts_in_the_cache(mixed):
    with st.load(mixed, expert_cache=WHOLE // 3, **SMALL) as llm:
        prefill_then_decode(llm, tokens(30), 29)
        before = resident(llm)
        llm.logits(tokens(120, seed=5))
        assert resident(llm) == before


def test_buffers_borrow_the_coldest_slots_and_give_them_back(mixed, monkeypatch):
    with st.load(mixed, expert_cache=WHOLE // 2, **SMALL) as llm:
        plan, expected = replace(plan_of(llm), group_bytes=0), prefill_then_decode(llm, tokens(60), 30)
    monkeypatch.setattr(
        "strata_triton.runtime.planner.one_card.budget_of", lambda *_: (plan.device_bytes - WHOLE // 5, 0)
    )
    with st.load(mixed, expert_cache=WHOLE // 2, vram="1GiB", **SMALL) as llm:
        assert torch.equal(prefill_then_decode(llm, tokens(60), 30), expected)
        slots, held, lend = cache_of(llm), [], type(cache_of(llm)).lend
        before, heats = resident(llm), slots.table.heats.cpu().view(LAYERS, -1).clone()
        monkeypatch.setattr(
            slots, "lend", lambda size: (lend(slots, size), held.append(sum(map(len, slabs_of(slots)))))[0]
        )
        llm.logits(tokens(40, seed=5))
        assert 0 < held[0] <= plan.expert_bytes - WHOLE // 5 and sum(map(len, slabs_of(slots))) == plan.expert_bytes
        after = resident(llm)
        assert before - after and len(before & after) > len(before) / 3
        for pool in plan.pools:
            left, stayed = (
                [heats[pair] for pair in pairs if pair[0] in pool.layers] for pairs in (before - after, before & after)
            )
            assert max(left, default=0) <= min(stayed)
        assert torch.equal(prefill_then_decode(llm, tokens(60), 30), expected)


def test_only_long_chunks_send_experts_ahead_of_their_routes(mixed, monkeypatch):
    with st.load(mixed, **SMALL) as llm:
        expected = llm.logits([7] * 20 + tokens(60))
    moved = []
    for ahead in (False, True):
        if ahead:
            monkeypatch.setattr(prefill, "_PREFETCH_TOKENS", 8)
        with st.load(mixed, expert_cache=ONE, ram=0, **SMALL) as llm:
            moved.append(greedy(llm, [7] * 20, 1).stats.file_bytes)
            assert torch.equal(llm.logits([7] * 20 + tokens(60)), expected)
    assert moved[0] < WHOLE / 3 and moved[0] < moved[1] < WHOLE


def test_a_short_read_goes_through_the_decode_kernels_and_warms_the_cache(mixed, monkeypatch):
    lengths, submit = [], CachedDecode.submit
    with st.load(mixed, expert_cache=WHOLE // 2, **SMALL | {"short_read": 20}) as llm:
        monkeypatch.setattr(CachedDecode, "submit", lambda *given: lengths.append(len(given[1].x)) or submit(*given))
        llm.logits(tokens(21))
        llm.logits(tokens(20))
    assert lengths[::LAYERS] == [8, 8, 4]


def test_neighbouring_experts_share_a_read(mixed, monkeypatch):
    reads, real = [], OpenFile.read_into
    monkeypatch.setattr(OpenFile, "read_into", lambda *given: (reads.append(len(given[2])), real(*given)))
    with st.load(mixed, device="cpu", expert_cache=ONE, resident_experts=True, **SMALL):
        assert [count for count in reads if count > 1] == [EXPERTS] * 3 * LAYERS


@pytest.mark.parametrize("options", [{}, {"expert_cache": ONE, "ram": 0}], ids=["resident", "cached"])
def test_a_file_that_shrinks_or_changes_is_an_error(options, mixed, tmp_path):
    model, whole = shutil.copy(mixed, tmp_path), mixed.read_bytes()
    with st.load(model, **SMALL, **options) as llm:
        expected, stream = greedy(llm, tokens(20), 6).tokens, llm.stream(tokens(20), temperature=0)
        next(stream)
        os.truncate(model, 4096)
        for use in (lambda: next(stream), lambda: llm.logits(tokens(20)), lambda: greedy(llm, tokens(20), 1)):
            with pytest.raises(st.StrataError, match=r"has shrunk.*load the model again"):
                use()
        write_mixed(tmp_path / mixed.name, seed=1)
        with pytest.raises(st.StrataError, match="overwritten"):
            llm.logits([1])
        (tmp_path / mixed.name).write_bytes(whole)
        assert greedy(llm, tokens(20), 6).tokens == expected
        os.unlink(model)  # noqa: PTH108
        assert greedy(llm, tokens(20), 6).tokens == expected


@pytest.mark.parametrize("length", [3, 20])
@pytest.mark.parametrize(("outcome", "message"), [(OSError(errno.EIO, "I/O error"), "I/O error"), (0, "has shrunk")])
def test_a_read_that_fails_is_an_error_and_spoils_nothing(outcome, message, length, mixed, monkeypatch):
    with st.load(mixed, **SMALL) as llm:
        expected = llm.logits(tokens(length))
    with st.load(mixed, expert_cache=WHOLE // 2, ram=0, **SMALL) as llm:
        with monkeypatch.context() as patch, pytest.raises(st.StrataError, match=message):
            patch.setattr(OpenFile, "_read_some", mock.Mock(side_effect=[outcome] * 999))
            llm.logits(tokens(length))
        assert torch.equal(llm.logits(tokens(length)), expected)


@pytest.mark.parametrize("scattering", [True, False], ids=["preadv", "windows"])
def test_reads_may_come_in_short_pieces(scattering, tmp_path, monkeypatch):
    (path := tmp_path / "bytes").write_bytes(bytes(range(256)))
    file, buffers = OpenFile(path), [bytearray(size) for size in (5, 1, 30)]
    if scattering:
        monkeypatch.setattr(os, "preadv", lambda fd, views, at, real=os.preadv: min(real(fd, views, at), 4))
    else:
        monkeypatch.delattr(os, "preadv")
    file.read_into(100, list(map(memoryview, buffers)))
    assert b"".join(buffers) == bytes(range(100, 136))


def test_closing_frees_the_slots_and_the_pinned_memory_at_once(mixed):
    llm = st.load(mixed, expert_cache=WHOLE // 2, resident_experts=True, **SMALL)
    greedy(llm, tokens(20), 3)
    owned = [*slabs_of(cache_of(llm)), *pinned_pages(llm)]
    owned = list(map(weakref.ref, owned))
    gc.disable()
    try:
        llm.close()
        assert len(owned) >= 2 and not any(reference() is not None for reference in owned)
    finally:
        gc.enable()


@pytest.mark.parametrize("count", [1, 100, 900])
def test_rows_that_leave_no_page_mapped_are_the_same_rows(count, tiny_models):
    model = read_model(open_model(tiny_models("qwen4exp").gguf))
    buffers = []
    for frugal in (False, True):
        reader = InputReader(model, frugal, 256, 256)
        buffers.append(torch.zeros(reader.buffer_bytes(count), dtype=torch.uint8))
        run = Tokens(np.array(tokens(count + 3), np.int32), 3, count + 3, np.zeros(2, np.int64))
        reader.fill(reader.host_view(buffers[-1], count), [run])
    assert torch.equal(*buffers) and buffers[0][32:].any()


def test_merged_and_padded_experts_come_from_the_file_too(contents, tmp_path):
    """Gate and up in one tensor; and rows of 20 floats, which are padded in a copy."""
    for layer in range(2):
        gate, up, down = (
            contents.tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up", "down")
        )
        contents.tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate([gate[:, :20], up[:, :20]], 1)
        contents.tensors[f"blk.{layer}.ffn_down_exps.weight"] = down[..., :20].copy()
    contents.keys["qwen3moe.expert_feed_forward_length"] = 20
    model, results = contents.write(tmp_path / "merged.gguf"), []
    for options in ({}, {"expert_cache": "40KiB", "ram": "60KiB"}):
        with st.load(model, **SMALL, **options) as llm:
            results.append(prefill_then_decode(llm, tokens(20), 4))
            assert bool(counters_of(llm).file_bytes) == bool(options)
    assert torch.equal(*results)
