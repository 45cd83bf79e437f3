"""The CPU's share of the misses: its results, the cache beside it, its switches, and its failures."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels import startup
from strata_triton.kernels.cpu import pool, workers
from strata_triton.kernels.parity.placement import Collect, Publish
from strata_triton.runtime.experts.cpu.background import BackgroundCopies
from strata_triton.runtime.experts.cpu.executor import usual_workers
from strata_triton.runtime.experts.cpu.launcher import Launcher
from strata_triton.support import host
from tests.conftest import BEST
from tests.support.blocks import relative_error
from tests.support.drafts import forced, rig
from tests.support.graphs import pretend_graphs
from tests.support.internals import (
    Stepper,
    check_slot_table,
    counters_of,
    cpu_executor,
    cpu_internals,
    has_launcher,
    prefill_then_decode,
    resident,
)
from tests.support.placement import LAYERS, SPEC, USED, WHOLE, interrupted_at, tokens, write_mixed

CACHED = {"context": 128, "prefill": 40, "expert_cache": WHOLE // 4, "ram": 2 * WHOLE, "draft": "ngram"}
IDS = tokens(40)


def reference(mixed, **options):
    with st.load(mixed, context=128, prefill=40, draft=None, **options) as llm:
        return forced(llm, IDS, 10)


def its_threads():
    return [
        thread for thread in threading.enumerate() if thread.name.endswith(("-launcher", "-worker", "-background_0"))
    ]


@pytest.mark.parametrize("check", [Publish(512, 10, 2560), Publish(3, 1, 40), Collect()], ids=repr)
def test_the_kernels(check, triton_device):
    assert not check.run(triton_device).fault


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen4exp"])
def test_it_matches_transformers(architecture, tiny_models, monkeypatch):
    tiny = tiny_models(architecture)
    with st.load(tiny.gguf, precision="exact", context=64, expert_cache="19KiB", ram="1GiB", cpu_share=1) as llm:
        computed, serve = [], pool.ExpertPool.serve
        monkeypatch.setattr(pool.ExpertPool, "serve", lambda *given: computed.append(serve(*given)) or computed[-1])
        found = prefill_then_decode(llm, IDS, 20)
        assert computed and (sum(computed) > 0 or BEST.type != "cpu")
    assert (found - tiny.reference(torch.tensor([IDS])).logits[0]).abs().max() < 5e-5


@pytest.mark.parametrize(
    ("share", "ram", "pipe", "readable", "graphs"),
    [
        (1, 2, True, True, True), (0.5, 2, False, True, False), (0.5, 0.2, True, True, True),
        (1, 0.4, False, False, False),
        (0.3, 0.6, True, True, True), (0.7, 2, True, False, True),
    ],
)  # fmt: skip
def test_verify_batches_at_any_share_and_from_any_source(
    share, ram, pipe, readable, graphs, mixed, monkeypatch, caplog
):
    expected = reference(mixed, precision="exact")
    if graphs:
        pretend_graphs(monkeypatch)
    monkeypatch.setattr(startup, "reads_host_memory", lambda *_: readable)
    options = CACHED | {"cpu_share": share, "ram": int(ram * WHOLE), "verify_pipe": pipe, "precision": "exact"}
    with st.load(mixed, **options) as llm:
        assert np.abs(forced(rig(llm, IDS, wrong=0.3), IDS, 10) - expected).max() < 2e-5
        assert has_launcher(llm) == pipe
        check_slot_table(llm)
    assert not its_threads() and "slower" not in caplog.text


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
            results.append(prefill_then_decode(llm, IDS[:5], 4))
    assert (results[0] - results[1]).abs().max() < 2e-5


@pytest.mark.parametrize("share", [0.25, 0.5, 1])
def test_the_share_is_kept(share, mixed, monkeypatch):
    with st.load(mixed, **CACHED | {"expert_cache": WHOLE // 16}, cpu_share=share) as llm:
        stepper, computed, serve = Stepper(llm), [], pool.ExpertPool.serve
        stepper.prefill(IDS[:1])
        monkeypatch.setattr(pool.ExpertPool, "serve", lambda *given: computed.append(serve(*given)) or computed[-1])
        before = counters_of(llm)
        for token in IDS:
            stepper.decode(token)
        assert len(computed) == len(IDS) * LAYERS
        assert abs(sum(computed) - share * (counters_of(llm).expert_misses - before.expert_misses)) <= 1


@pytest.mark.parametrize("ram", [WHOLE // 2, 2 * WHOLE])
def test_the_cache_adapts_when_the_cpu_computes_every_miss(ram, mixed):
    with st.load(mixed, **CACHED | {"ram": ram, "draft": None}, cpu_share=1) as llm:
        stepper = Stepper(llm)
        prefill_then_decode(llm, IDS, 30)
        before, misses = resident(llm), []
        stepper.prefill([7])
        for _ in range(60):
            stepper.decode(7)
            misses.append(counters_of(llm).expert_misses)
        assert resident(llm) != before and misses[-1] - misses[-21] <= LAYERS * USED


def test_the_switches(mixed, monkeypatch, caplog):
    def run(**options):
        with st.load(mixed, **CACHED, cpu_share=1, short_read=0, **options) as llm:
            return cpu_executor(llm) and has_launcher(llm), forced(llm, IDS, 10)

    monkeypatch.setenv("STRATA_VERIFY_PIPE", "0")
    assert run()[0] is False and run(verify_pipe=True)[0] is True
    monkeypatch.setenv("STRATA_VERIFY_STEPPED", "0")
    monkeypatch.setenv("STRATA_VERIFY_HOST_UNCACHED", "1")
    off, logits = run()
    assert off is None and np.array_equal(logits, reference(mixed)) and run(verify_stepped=True)[0] is False
    assert "STRATA_VERIFY_HOST_UNCACHED is ignored" in caplog.text


@pytest.mark.parametrize("siblings", [{9}, set()])
def test_the_launcher_is_on_by_default_only_beside_an_smt_sibling(siblings, mixed, monkeypatch):
    monkeypatch.setattr(host, "siblings", lambda: siblings)
    with st.load(mixed, **CACHED, cpu_share=1, pipe_helper_sibling=False) as llm:
        assert has_launcher(llm) == bool(siblings)


@pytest.mark.parametrize(
    ("cores", "siblings", "expected"), [(8, {9}, 8), (16, set(), 12), (8, set(), 8), (1, set(), 1)]
)
def test_the_workers_leave_room_for_the_launcher(cores, siblings, expected, monkeypatch):
    monkeypatch.setattr(workers, "physical_cores", lambda: cores)
    monkeypatch.setattr(host, "siblings", lambda: siblings)
    assert usual_workers(torch.device("cuda")) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a core's threads")
def test_the_launcher_moves_to_the_sibling(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for cpu in allowed:  # as if they were all one core
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"0-{max(allowed)}\n")
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_siblings_of", host._siblings_of.__wrapped__)
    for to_sibling in (True, False):
        launcher, seen = Launcher(to_sibling), []
        launcher.follow(lambda: None)
        launcher.wait(launcher.post(lambda: None, lambda seen=seen: seen.append(os.sched_getaffinity(0))))
        launcher.close()
        assert len(seen[0]) == max(len(allowed) - to_sibling, 1) and os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("pipe", [True, False])
@pytest.mark.parametrize("fault", ["activations", "copy list", "stale", "launcher", "copier"])
def test_a_fault_is_an_error_and_spoils_nothing(fault, pipe, mixed, monkeypatch):
    expected, options = reference(mixed, precision="exact"), CACHED | {"precision": "exact"}
    monkeypatch.setattr(startup, "reads_host_memory", lambda *_: False)  # so that a thread makes the copies
    if pipe:
        pretend_graphs(monkeypatch)  # the launcher takes only graphs
    with st.load(mixed, **options, cpu_share=1, verify_pipe=pipe) as llm:
        (_, rows, shape, published), accept, calls = cpu_internals(llm), pool.accept_rows, iter(range(7))
        drain = published.synchronize

        def spoil():
            drain()
            if next(calls, None) is None:
                if fault == "launcher":
                    raise st.StrataError("broken")
                if fault == "stale":  # as if the row had been read before
                    accept(rows, 2, 3, shape.token_words, 3)
                else:
                    rows[{"activations": 2, "copy list": 1}[fault], 20] ^= 1 << 9

        def broken(*_):
            raise st.StrataError("broken")

        with monkeypatch.context() as patch, pytest.raises(st.StrataError, match=r"broken|fails its checksum"):
            patch.setattr(
                *((BackgroundCopies, "_deliver", broken) if fault == "copier" else (published, "synchronize", spoil))
            )
            forced(llm, IDS, 10)
        assert np.abs(forced(llm, IDS, 10) - expected).max() < 2e-5
        check_slot_table(llm)


@pytest.mark.parametrize(("ram", "pipe"), [(WHOLE // 3, True), (2 * WHOLE, True), (WHOLE // 2, False)])
def test_an_interrupt_at_any_line_changes_no_later_reply(ram, pipe, mixed, monkeypatch):
    expected, options = reference(mixed, precision="exact")[:8], CACHED | {"ram": ram, "precision": "exact"}
    if pipe:
        pretend_graphs(monkeypatch)
    with st.load(mixed, **options, cpu_share=0.6, verify_pipe=pipe) as llm:
        stepper = Stepper(rig(llm, IDS, wrong=0.3))
        for line in np.random.default_rng(0).integers(900, size=20):
            stepper.prefill(IDS[:3])
            with interrupted_at(line):
                for token in IDS:
                    stepper.sequence.decode(token, 0, 0, 0)
                pytest.fail("it was not interrupted")
            assert np.abs(forced(llm, IDS[:19], 10) - expected).max() < 2e-5
            check_slot_table(llm)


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
