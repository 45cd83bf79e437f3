"""The CPU's share of the misses: its results, the cache beside it, its switches, and its failures."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.cpu import pool, workers
from strata_triton.kernels.parity.placement import Collect, Publish
from strata_triton.kernels.slot_table import WHOLE as ONE_EXPERT
from strata_triton.modelfile import ModelFile
from strata_triton.runtime import planner
from strata_triton.runtime.cache import balance, sharing
from strata_triton.runtime.stepped.background import Background
from strata_triton.runtime.stepped.helper import Helper
from strata_triton.runtime.stepped.window import usual_workers
from strata_triton.support import host
from tests.conftest import BEST
from tests.support.blocks import relative_error
from tests.support.drafts import forced, rig
from tests.support.graphs import pretend_graphs
from tests.support.placement import (
    LAYERS,
    SPEC,
    USED,
    WHOLE,
    cache_of,
    check_books,
    interrupted_at,
    read_then_step,
    resident,
    tokens,
    write_mixed,
)

CACHED = {"context": 128, "prefill": 40, "expert_cache": WHOLE // 4, "ram": 2 * WHOLE, "draft": "ngram"}
IDS = tokens(40)


def reference(mixed, **options):
    with st.load(mixed, context=128, prefill=40, draft=None, **options) as llm:
        return forced(llm, IDS, 10)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name.endswith(("-helper", "-worker", "-follow_0"))]


@pytest.mark.parametrize("check", [Publish(512, 10, 2560), Publish(3, 1, 40), Collect()], ids=repr)
def test_the_kernels(check, triton_device):
    assert not check.run(triton_device).fault


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen4exp"])
def test_it_matches_transformers(architecture, tiny_models):
    tiny = tiny_models(architecture)
    with st.load(tiny.gguf, precision="exact", context=64, expert_cache="19KiB", cpu_share=1) as llm:
        found = read_then_step(llm, IDS, 20)
        assert cache_of(llm)._stepped.file_bytes > 0 or BEST.type != "cpu"
    assert (found - tiny.reference(torch.tensor([IDS])).logits[0]).abs().max() < 5e-5


@pytest.mark.parametrize(
    ("share", "ram", "pipe", "readable", "graphs"),
    [
        (1, 2, True, True, True), (0.5, 2, False, True, False), (0.5, 0, True, True, True), (1, 0, False, True, False),
        (0.3, 0.6, True, True, False), (0.7, 2, True, False, True),
    ],
)  # fmt: skip
def test_windows_at_any_share_and_from_any_source(share, ram, pipe, readable, graphs, mixed, monkeypatch, caplog):
    expected = reference(mixed, precision="exact")
    if graphs:
        pretend_graphs(monkeypatch)
    monkeypatch.setattr(kernels_for(BEST), "reads_host_memory", lambda *_: readable)
    options = CACHED | {"cpu_share": share, "ram": int(ram * WHOLE), "verify_pipe": pipe, "precision": "exact"}
    with st.load(mixed, **options) as llm:
        assert np.abs(forced(rig(llm, IDS, wrong=0.3), IDS, 10) - expected).max() < 2e-5
        assert (cache_of(llm)._stepped._helper is not None) == pipe
        check_books(llm)
    assert not helpers() and "slower" not in caplog.text


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_eight_bit_activations_with_any_number_of_workers(threads, mixed):
    with st.load(mixed, **CACHED, cpu_share=1, threads=threads) as llm:
        found = forced(rig(llm, IDS), IDS, 10)
    errors = [relative_error(*map(torch.from_numpy, rows)) for rows in zip(found, reference(mixed), strict=True)]
    assert np.median(errors) < 2e-2


def test_the_triton_kernels_leave_the_cpus_experts_out(tmp_path, triton_device):
    spec = SPEC._replace(layers=2, moe=(6, 2, 64), gate_up={"Q8_0": 2}, down={"Q2_0": 2})
    model, results = write_mixed(tmp_path / "small.gguf", spec=spec), []
    for options in ({}, {"expert_cache": 100_000, "ram": 250_000, "cpu_share": 0.6}):
        with st.load(model, device=str(triton_device), precision="exact", context=16, draft=None, **options) as llm:
            results.append(read_then_step(llm, IDS[:5], 4))
    assert (results[0] - results[1]).abs().max() < 2e-5


@pytest.mark.parametrize("share", [0.25, 0.5, 1])
def test_the_share_is_kept(share, mixed, monkeypatch):
    with st.load(mixed, **CACHED | {"ram": 0, "expert_cache": WHOLE // 16}, cpu_share=share) as llm:
        engine, computed, serve = llm._shared.engine, [], pool.ExpertPool.serve
        engine.read(IDS[:1])
        monkeypatch.setattr(pool.ExpertPool, "serve", lambda *given: computed.append(serve(*given)) or computed[-1])
        before = engine.counts()
        for token in IDS:
            engine.step(token)
        assert len(computed) == len(IDS) * LAYERS
        assert abs(sum(computed) - share * (engine.counts().expert_misses - before.expert_misses)) <= 1


@pytest.mark.parametrize("ram", [0, 2 * WHOLE])
def test_the_cache_adapts_when_the_cpu_computes_every_miss(ram, mixed):
    with st.load(mixed, **CACHED | {"ram": ram, "draft": None}, cpu_share=1) as llm:
        engine = llm._shared.engine
        read_then_step(llm, IDS, 30)
        before, misses = resident(llm), []
        engine.read([7])
        for _ in range(60):
            engine.step(7)
            misses.append(engine.counts().expert_misses)
        assert resident(llm) != before and misses[-1] - misses[-21] <= LAYERS * USED


def test_the_switches(mixed, monkeypatch, caplog):
    def stepped(**options):
        with st.load(mixed, **CACHED, cpu_share=1, short_read=0, **options) as llm:
            own = cache_of(llm)._stepped
            return own and (own._helper is not None), forced(llm, IDS, 10)

    monkeypatch.setenv("STRATA_VERIFY_PIPE", "0")
    assert stepped()[0] is False and stepped(verify_pipe=True)[0] is True
    monkeypatch.setenv("STRATA_VERIFY_STEPPED", "0")
    monkeypatch.setenv("STRATA_VERIFY_HOST_UNCACHED", "1")
    off, logits = stepped()
    assert off is None and np.array_equal(logits, reference(mixed)) and stepped(verify_stepped=True)[0] is False
    assert "STRATA_VERIFY_HOST_UNCACHED is ignored" in caplog.text


def test_auto_follows_the_bus_and_the_cores():
    misses = balance.expected_misses(10, 1, cached=0.45)
    assert balance.best_share(35e-6, 300e-6, misses, 1, is_cut=False) == 0, "a wide bus and few cores"
    assert balance.best_share(300e-6, 100e-6, misses, 1, is_cut=False) > 0.7, "a narrow bus"
    assert balance.best_share(300e-6, 100e-6, 0.01, 1, is_cut=False) == 0, "nearly all are resident"
    assert balance.best_share(300e-6, 100e-6, 0.01, 1, is_cut=True) > 0.7
    for length in (1, 4):  # measured on an H100, where every share above 0 was slower
        assert not balance.best_share(51e-6, 53e-6, balance.expected_misses(10, length, 0.14), length, False)
    assert 0 < balance.split_for(1, 1.0, 1).allowance < balance.split_for(1, 35e-6, 1).allowance


@pytest.mark.parametrize(("cores", "siblings", "expected"), [(8, {9}, 8), (16, set(), 12), (1, set(), 1)])
def test_the_workers_leave_room_for_the_helper(cores, siblings, expected, monkeypatch):
    monkeypatch.setattr(workers, "physical_cores", lambda: cores)
    monkeypatch.setattr(host, "siblings", lambda: siblings)
    assert usual_workers(torch.device("cuda")) == expected


@pytest.mark.parametrize(("fetch", "shared"), [(1e-7, False), (1.0, True)])
def test_auto_measures_at_the_load(fetch, shared, mixed, monkeypatch):
    monkeypatch.setattr(sharing, "_fetch_seconds", lambda *_: fetch)
    place = planner.place
    monkeypatch.setattr(planner, "place", lambda own, options: place(replace(own, may_share=True), options))
    with st.load(mixed, **CACHED) as llm:
        splits = cache_of(llm)._splits
        assert len(splits) == 4 * shared and all(split.share > 0.9 * ONE_EXPERT for split in splits.values())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a core's threads")
def test_the_helper_moves_to_the_sibling(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for cpu in allowed:  # as if they were all one core
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"0-{max(allowed)}\n")
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_siblings_of", host._siblings_of.__wrapped__)
    for to_sibling in (True, False):
        helper, seen = Helper(to_sibling), []
        helper.follow()
        helper.wait(helper.post(lambda: None, lambda seen=seen: seen.append(os.sched_getaffinity(0))))
        helper.close()
        assert len(seen[0]) == max(len(allowed) - to_sibling, 1) and os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("pipe", [True, False])
@pytest.mark.parametrize("fault", ["activations", "orders", "stale", "helper", "copier"])
def test_a_fault_is_an_error_and_spoils_nothing(fault, pipe, mixed, monkeypatch):
    expected, options = reference(mixed, precision="exact"), CACHED | {"ram": 0, "precision": "exact"}
    with st.load(mixed, **options, cpu_share=1, verify_pipe=pipe) as llm:
        stepped, accept, calls = cache_of(llm)._stepped, pool.accept_rows, iter(range(7))
        drain = stepped._drained.synchronize

        def spoil():
            drain()
            if next(calls, None) is None:
                if fault == "helper":
                    raise st.StrataError("broken")
                if fault == "stale":  # as if the row had been read before
                    accept(stepped._rows, 2, 3, stepped._shape.token_words, 3)
                else:
                    stepped._rows[{"activations": 2, "orders": 1}[fault], 20] ^= 1 << 9

        def broken(*_):
            raise st.StrataError("broken")

        with monkeypatch.context() as patch, pytest.raises(st.StrataError, match=r"broken|fails its checksum"):
            patch.setattr(
                *((Background, "_deliver", broken) if fault == "copier" else (stepped._drained, "synchronize", spoil))
            )
            forced(llm, IDS, 10)
        assert np.abs(forced(llm, IDS, 10) - expected).max() < 2e-5
        check_books(llm)


@pytest.mark.skipif(not pool._populator(), reason="the system cannot report a failed read of a mapped page")
def test_a_worker_that_cannot_read_the_file_reports_it(mixed, tmp_path, monkeypatch):
    model = shutil.copy(mixed, tmp_path)
    with st.load(model, **CACHED | {"ram": 0}, cpu_share=1) as llm:
        monkeypatch.setattr(ModelFile, "check", lambda file: None)
        os.truncate(model, 4096)
        with pytest.raises(st.StrataError, match="has shrunk"):
            cache_of(llm)._stepped.compute(2, np.arange(3))


@pytest.mark.parametrize(("ram", "pipe"), [(0, True), (2 * WHOLE, True), (WHOLE // 2, False)])
def test_an_interrupt_at_any_line_changes_no_later_reply(ram, pipe, mixed):
    expected, options = reference(mixed, precision="exact")[:8], CACHED | {"ram": ram, "precision": "exact"}
    with st.load(mixed, **options, cpu_share=0.6, verify_pipe=pipe) as llm:
        engine = rig(llm, IDS, wrong=0.3)._shared.engine
        for line in np.random.default_rng(0).integers(900, size=20):
            engine.read(IDS[:3])
            with interrupted_at(line):
                for token in IDS:
                    engine.advance(token, 4, lambda logits: 0)
                pytest.fail("it was not interrupted")
            assert np.abs(forced(llm, IDS[:19], 10) - expected).max() < 2e-5
            check_books(llm)


_ENDLESS = """
import signal, sys, strata_triton as st
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
size = int(sys.argv[2])
llm = st.load(sys.argv[1], expert_cache=size, ram=size, cpu_share=0.5, draft="ngram", context=64)
llm.generate([1, 2, 3], max_tokens=9)
print("ready", flush=True)
while sys.argv[3] == "endless":
    llm.generate([1, 2, 3])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize("end", ["endless", "exit"])
def test_ctrl_c_and_an_exit_without_close_are_clean(end, mixed):
    command = [sys.executable, "-c", _ENDLESS, str(mixed), str(WHOLE // 4), end]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            if end == "endless":
                time.sleep(0.2)
                child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=60)[1]
        finally:
            child.kill()
    assert (child.returncode, errors[-18:]) == (
        (-signal.SIGINT, "KeyboardInterrupt\n") if end == "endless" else (0, "")
    )
