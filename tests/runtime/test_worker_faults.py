"""Workers that fail, stall, die and come back, and the processes that a model starts."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.experts import transport
from strata_triton.runtime.experts.peer import client
from strata_triton.runtime.planner import peers
from strata_triton.runtime.planner.duties import Duty
from strata_triton.runtime.worker.service import Service
from strata_triton.support.card_names import parse_peer
from tests.conftest import BEST
from tests.support import xpu as intel
from tests.support.cards import CACHED, SMALL, sized, split_short_chunks
from tests.support.graphs import pretend_graphs
from tests.support.internals import counters_of, prefill_then_decode
from tests.support.placement import SPEC, WHOLE, tokens, write_mixed
from tests.support.workers import clients_of, serving_worker, use_every_peer, wait_until, worker_command

CPU = {"device": "cpu", "prefill": 48}


@pytest.fixture(autouse=True)
def _quick_returns(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.01)


def work(llm):
    """A chunk, a short prefill, and three steps."""
    return prefill_then_decode(llm, tokens(55), 3)


@contextlib.contextmanager
def failing_at(request, how, monkeypatch):
    """A worker that is a thread raises, or stalls, at its request of this number."""
    count, released, answer = itertools.count(), threading.Event(), Service.is_step

    def faulty(*arguments):
        if next(count) == request:
            released.wait(60 if how == "stalls" else 0)
            raise RuntimeError("device lost")
        return answer(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Service, "is_step", faulty)
        patch.setattr(transport, "PATIENCE", 0.5 if how == "stalls" else 60)
        patch.setattr("strata_triton.runtime.worker.server._HANDOVER_SECONDS", 0.1)
        try:
            yield
        finally:
            released.set()


@pytest.mark.parametrize("whole", [True, False], ids=["without a cache", "with one"])
@pytest.mark.parametrize(
    ("how", "fault"), [("raises", "has failed: RuntimeError: device lost"), ("stalls", "has not answered for 0.5 s")]
)
def test_a_fault_at_any_request_changes_no_bit(how, fault, whole, mixed, monkeypatch, caplog):
    split_short_chunks(monkeypatch)
    pretend_graphs(monkeypatch)
    options = CACHED | CPU | {"ram": WHOLE, "parallel": 1, "draft": None}
    with st.load(mixed, **options, peer="cpu" if whole else sized(mixed, "cpu", "peer", WHOLE // 2, **options)) as llm:
        expected, (peer,) = work(llm), clients_of(llm)
        for request in (0, 3, 9, 14) if how == "raises" else (1, 13):
            first = peer.ready
            caplog.clear()
            with failing_at(request, how, monkeypatch):
                assert torch.equal(work(llm), expected), request
            wait_until(lambda: "peer cpu is back" in caplog.text)
            assert f"peer cpu {fault}" in caplog.text and "which is slower" in caplog.text and peer.ready is not first
        before = counters_of(llm)
        assert torch.equal(work(llm), expected) and (counters_of(llm) - before).file_bytes == 0


def test_the_main_sides_ram_serves_the_experts_of_a_lost_peer_for_prompts(mixed, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 60)
    monkeypatch.setattr(peers, "equal_duties", lambda *_: [Duty(0.5, False, True)])
    with st.load(mixed, **CACHED | CPU | {"ram": WHOLE}, peer="cpu") as llm:
        expected, (peer,) = work(llm), clients_of(llm)
        assert counters_of(llm).peer_rows
        peer.process.end()
        wait_until(lambda: not peer.ready)
        assert torch.equal(work(llm), expected) and counters_of(llm).file_bytes == 0


def test_the_triton_kernels_stand_in_with_the_same_bits(tmp_path, triton_device, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 60)
    spec = SPEC._replace(layers=1, moe=(6, 2, 64), gate_up={"IQ4_NL": 1}, down={"Q2_0": 1})
    options = SMALL | {"device": str(triton_device), "expert_cache": 30_000, "peer": f"{triton_device}@2GiB"}
    with st.load(write_mixed(tmp_path / "small.gguf", spec=spec), **options) as llm:
        expected = prefill_then_decode(llm, tokens(11), 2)
        clients_of(llm)[0].process.end()
        assert torch.equal(prefill_then_decode(llm, tokens(11), 2), expected) and counters_of(llm).file_bytes


def test_a_worker_that_is_started_again_is_taken_back(mixed, tiny, monkeypatch, caplog):
    use_every_peer(monkeypatch)
    with contextlib.ExitStack() as first:
        address = first.enter_context(serving_worker(mixed))
        with st.load(mixed, **CACHED | CPU, precision="exact", peer=address) as llm:
            expected, port = work(llm), parse_peer("peer", address).port
            first.close()
            assert (work(llm) - expected).abs().max() < 2e-5 and counters_of(llm).file_bytes
            with serving_worker(tiny.gguf, port=port):
                wait_until(lambda: "is not back yet: it serves tiny.gguf" in caplog.text)
            with serving_worker(mixed, port=port):
                wait_until(lambda: clients_of(llm)[0].ready)
                assert torch.equal(work(llm), expected)


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_process_is_started_replaced_and_ended_for_the_user(mixed, real_processes):
    with st.load(mixed, **CACHED, peer=f"{BEST}@2GiB") as llm:
        expected, (peer,) = work(llm), clients_of(llm)
        process = psutil.Process(peer.process.pid)
        assert {row.laddr.ip for row in process.net_connections()} == {"127.0.0.1"}
        assert peer.process.key not in " ".join(process.cmdline())
        process.kill()
        assert torch.equal(work(llm), expected) and counters_of(llm).file_bytes
        wait_until(lambda: peer.ready, 180)
        before, second = counters_of(llm), peer.process.pid
        assert torch.equal(work(llm), expected) and not (counters_of(llm) - before).file_bytes
        os.kill(second, signal.SIGSTOP)
        began = time.monotonic()
    assert is_gone(second) and time.monotonic() - began < 10, "closing waits for no worker"


def test_no_worker_outlives_a_killed_parent(mixed):
    code = """if True:
        import os, sys, torch
        from strata_triton.options import LoadOptions
        from strata_triton.runtime.experts.peer.process import WorkerProcess
        worker = WorkerProcess(sys.argv[1], torch.device("cpu"), LoadOptions())
        worker.address()
        print(worker.pid, flush=True)
        os.kill(os.getpid(), 9)
    """
    with subprocess.Popen([sys.executable, "-c", code, mixed], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        wait_until(lambda: is_gone(pid), 10)


def test_the_command_serves_until_it_is_stopped(mixed, monkeypatch):
    use_every_peer(monkeypatch)
    monkeypatch.setenv("STRATA_WORKER_KEY", "schlüssel")
    with worker_command(mixed, "--port", 0, "--device", "cpu", env=os.environ | {"TRITON_INTERPRET": "0"}) as worker:
        with st.load(mixed, **CACHED | CPU, peers=worker.address) as llm:
            assert llm.generate(tokens(20), max_tokens=2).stats.peer_rows
            worker.terminate()
            assert worker.wait(20) == 0 and "serving 127.0.0.1" in worker.stderr.read()


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "1"), ({"ZE_AFFINITY_MASK": "3, 0.1"}, "0.1"), ({"ONEAPI_DEVICE_SELECTOR": "level_zero:0,1"}, "1")],
)
def test_a_worker_sees_only_its_card(given, expected, xpu):
    xpu(intel.B580, intel.B580)
    found = devices.seeing_only(torch.device("xpu:1"), given | {"HOME": "/"})
    assert found == {"HOME": "/", "ZE_AFFINITY_MASK": expected}
    found = devices.seeing_only(torch.device("cuda:0"), {"CUDA_VISIBLE_DEVICES": "GPU-7f,2"})
    assert found == {"CUDA_VISIBLE_DEVICES": "GPU-7f"}
