"""Real Granite on several processes and hosts. The hosts are network namespaces, which only root may make."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import pytest

import strata_triton as st
from tests.support.command import ROOT
from tests.support.internals import plan_of
from tests.support.namespaces import host
from tests.support.workers import clients_of, use_every_peer, wait_until, worker_command

pytestmark = pytest.mark.slow
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it makes network namespaces")

GRANITE = ROOT / ".cache/granite-3.1-1b-a400m-instruct-IQ4_XS.gguf"
EXACT = {"device": "cpu", "precision": "exact", "prefix_cache": 0, "context": 1024}
PROMPT = [{"role": "user", "content": "Explain in a few sentences why the sky is blue, and why a sunset is red."}]
GREEDY = {"temperature": 0, "max_tokens": 32}


@pytest.fixture
def expected():
    return st.generate(GRANITE, PROMPT, **EXACT, **GREEDY).text


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("STRATA_WORKER_KEY", "a key for this test")


def worker_on(machine):
    flags = "--host", machine.address, "--port", 5000, "--device", "cpu", "--threads", 1
    return worker_command(GRANITE, *flags, prefix=machine.prefix, env=os.environ | {"TRITON_INTERPRET": "0"})


def reply_beside(fault, llm):
    """Have a fault happen in the middle of a reply. Return the text, and the longest pause between two tokens."""
    pieces, times = [], []
    for chunk in llm.stream(PROMPT, **GREEDY):
        pieces.append(chunk.text)
        times.append(time.monotonic())
        if len(pieces) == 5:
            fault()
    return "".join(pieces), max(later - earlier for earlier, later in itertools.pairwise(times))


def is_whole(llm, expected):
    reply = llm.generate(PROMPT, **GREEDY)
    return reply.text == expected and reply.stats.peer_rows > 0 == reply.stats.file_bytes


def test_two_local_peers(expected, real_processes):
    with st.load(GRANITE, **EXACT, peers=["cpu", "cpu"], threads=1) as llm:
        assert is_whole(llm, expected) and len({client.process.pid for client in clients_of(llm)}) == 2


@as_root
def test_two_workers_through_a_kill_a_partition_and_a_stall(expected, monkeypatch, caplog):
    """The second is 1 ms away in each direction."""
    use_every_peer(monkeypatch)
    with host(1) as near, host(2, delay=1e-3) as far, worker_on(near) as first, worker_on(far) as second:
        with st.load(GRANITE, **EXACT, peers=[first.address, second.address]) as llm, contextlib.ExitStack() as stack:
            clients = clients_of(llm)
            assert is_whole(llm, expected) and all(client.ready.round_trips > 500 for client in clients)
            assert plan_of(llm).peers[1].network.round_trip > 2e-3

            text, pause = reply_beside(first.kill, llm)
            assert text == expected and pause < 5 and f"peer {first.address} has closed" in caplog.text
            first = stack.enter_context(worker_on(near))
            wait_until(lambda: clients[0].ready)
            assert is_whole(llm, expected)

            for machine, client in zip((near, far), clients, strict=True):
                with contextlib.ExitStack() as partition:
                    text, pause = reply_beside(lambda: partition.enter_context(machine.cut_off()), llm)  # noqa: B023
                    assert text == expected and pause < 12 and f"peer {client.name} is cut off" in caplog.text
                wait_until(lambda: client.ready)  # noqa: B023
                assert is_whole(llm, expected)

            text, pause = reply_beside(lambda: first.send_signal(signal.SIGSTOP), llm)
            assert text == expected and 59 < pause < 65 and "has not answered for 60 seconds" in caplog.text
            first.send_signal(signal.SIGCONT)
            wait_until(lambda: clients[0].ready)
            assert is_whole(llm, expected)


@as_root
def test_every_port_keeps_to_the_workers_address(monkeypatch):
    use_every_peer(monkeypatch)
    with host(1) as near, worker_on(near) as worker, st.load(GRANITE, **EXACT, peer=worker.address):
        tables = (Path(f"/proc/{worker.pid}/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
        bound = [row.split()[1].partition(":")[0] for rows in tables for row in rows if row.split()[3] == "0A"]
        assert bound == ["020112C6"] * 2, "its own port and gloo's, both on 198.18.1.2"


@as_root
def test_a_millisecond_of_delay_keeps_a_worker_out_of_decode(expected, caplog):
    with host(2, delay=1e-3) as far, worker_on(far) as worker, st.load(GRANITE, **EXACT, peer=worker.address) as llm:
        assert llm.generate(PROMPT, **GREEDY).text == expected
        assert "it would slow decode" in caplog.text and not plan_of(llm).peers_decode
