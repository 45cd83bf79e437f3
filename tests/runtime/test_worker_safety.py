"""What a worker, and the model's side, refuse. Every socket here is one that the test has opened itself."""

import contextlib
import json
import shutil
import socket
import threading

import psutil
import pytest
import torch

import strata_triton as st
from strata_triton.runtime.experts.peer import channel, client, protocol
from strata_triton.runtime.experts.peer.protocol import Question
from strata_triton.support.card_names import parse_peer
from tests.support.cards import CACHED
from tests.support.internals import counters_of
from tests.support.placement import EXPERTS, LAYERS, tokens, write_mixed
from tests.support.workers import clients_of, serving_worker, use_every_peer, wait_until

KEY = "correct horse battery staple"


@pytest.fixture
def load(mixed, monkeypatch):
    use_every_peer(monkeypatch)
    return lambda address, model=mixed: st.load(model, **CACHED, device="cpu", peer=address)


def listening():
    return {row.laddr for row in psutil.Process().net_connections() if row.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(("ours", "theirs"), [("", KEY), (KEY, ""), (KEY, KEY + "s")])
def test_another_key_is_refused(ours, theirs, mixed, load, monkeypatch):
    monkeypatch.setenv("STRATA_WORKER_KEY", ours)
    with serving_worker(mixed, theirs) as address:
        with pytest.raises(st.StrataError, match=f"peer {address} has another key.*STRATA_WORKER_KEY"):
            load(address)


def test_the_key_is_proved_first_and_never_sent(mixed, load, monkeypatch):
    monkeypatch.setenv("STRATA_WORKER_KEY", KEY)
    said, say = [], channel.Channel.say
    monkeypatch.setattr(channel.Channel, "say", lambda end, **message: said.append(message) or say(end, **message))
    with serving_worker(mixed, KEY) as address, load(address):
        assert [list(message) for message in said[:4]] == [["nonce"], ["nonce"], ["proof"], ["proof"]]
    assert KEY not in json.dumps(said) and said[2] != said[3]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda line: line, "has another key"),  # it sends the model's own proof back
        (lambda line: b"HTTP/1.1 400 Bad Request\r\n", "does not speak a worker's protocol"),
        (lambda line: b'{"error": "\\u001b[2Jgone"}\n', r"\\x1b\[2Jgone"),
        (lambda line: b"", "has not answered for 0.2 seconds"),
    ],
)
def test_what_only_pretends_to_be_a_worker_learns_nothing(answer, message, load, monkeypatch):
    def pretend():
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            for line in connection.makefile("rb"):
                heard.extend(json.loads(line))
                connection.sendall(answer(line))

    monkeypatch.setenv("STRATA_WORKER_KEY", KEY)
    monkeypatch.setattr(client, "GREETING_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        heard, thread = [], threading.Thread(target=pretend)
        thread.start()
        with pytest.raises(st.StrataError, match=message):
            load(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        thread.join()
    assert set(heard) <= {"nonce", "proof"}


def test_a_port_without_a_worker_is_a_clear_error(load):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(st.StrataError, match=r"cannot be reached \(Connection refused\); start strata-triton w"):
            load(f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_another_model_is_refused_by_name(mixed, tiny, load, tmp_path):
    with serving_worker(mixed) as address:
        for model in (tiny.gguf, write_mixed(tmp_path / "tuned.gguf", seed=1)):
            with pytest.raises(st.StrataError, match=f"serves mixed.gguf, which is another model .* than {model.name}"):
                load(address, model)
        load(address, shutil.copy(mixed, tmp_path / "copy.gguf")).close()


def test_another_protocol_is_refused_by_name(mixed, load, monkeypatch):
    with serving_worker(mixed) as address:
        monkeypatch.setattr(protocol, "VERSION", 2)
        with pytest.raises(st.StrataError, match="speaks protocol 1, and the model's side 2; install one release"):
            load(address)


def test_it_serves_one_model_at_a_time(mixed, load, monkeypatch):
    monkeypatch.setattr("strata_triton.runtime.worker.server._HANDOVER_SECONDS", 0.5)
    with serving_worker(mixed) as address:
        with load(address) as llm:
            with pytest.raises(st.StrataError, match="is serving another model"):
                load(address)
            assert llm.generate(tokens(20), max_tokens=2).stats.file_bytes == 0
        load(address).close()


def test_strays_on_any_of_its_ports_do_no_harm(mixed, load):
    before = listening()
    with serving_worker(mixed) as address, contextlib.ExitStack() as strays:
        for _ in range(100):  # more than it keeps, and all silent
            strays.enter_context(socket.create_connection(parse_peer("peer", address)))
        with load(address) as llm:
            expected, ports = llm.logits(tokens(20)), listening() - before
            assert len(ports) == 3 and {host for host, _ in ports} == {"127.0.0.1"}
            for port in ports:
                for junk in (
                    b"",
                    b"GET / HTTP/1.1\r\n\r\n",
                    bytes(64),
                    b"[" * 100_000,
                    b'{"nonce": 1}\n',
                    b"\x01" + bytes(99),
                ):
                    with socket.create_connection(port) as stray, contextlib.suppress(OSError):
                        stray.sendall(junk)
            assert torch.equal(llm.logits(tokens(20)), expected) and counters_of(llm).file_bytes == 0


@pytest.mark.parametrize(
    ("question", "expert", "fault"),
    [
        (Question(LAYERS, 1), 0, "outside its terms"),
        (Question(0, 17), 0, "outside its terms"),
        (Question(0, 41, 41), 0, "outside its terms"),
        (Question(0, 20, 40, -1), 0, "outside its terms"),
        (Question(0, 1), EXPERTS, "an expert that the model lacks"),
        (Question(0, 20, 20), -1, "an expert that the model lacks"),
    ],
)
def test_a_request_of_a_wrong_size_ends_only_its_connection(question, expert, fault, mixed, load, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.01)
    with serving_worker(mixed) as address, load(address) as llm:
        (peer,), payload = clients_of(llm), torch.full((64,), expert, dtype=torch.int32).view(torch.uint8)
        first = peer.ready
        assert peer.ask(question, payload, torch.zeros(16, dtype=torch.uint8)).wait() is None
        wait_until(lambda: peer.ready not in (None, first))
        assert fault in first.fault and llm.generate(tokens(20), max_tokens=2).stats.peer_rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts": [LAYERS * EXPERTS]}, "experts that the model lacks"),
        ({"experts": [0.5]}, "experts that the model lacks"),
        ({"prefill": 1 << 40}, "no valid 'prefill'"),
        ({"rows": True}, "no valid 'rows'"),
        ({"sums": False, "mailbox": {"name": "anything", "size": 1}}, "shares no memory"),
    ],
)
def test_wrong_terms_are_refused(change, message, mixed, load, monkeypatch):
    original = protocol.Terms.message
    monkeypatch.setattr(protocol.Terms, "message", lambda terms: original(terms) | change)
    with serving_worker(mixed) as address, pytest.raises(st.StrataError, match=message):
        load(address)


def test_the_command_listens_elsewhere_only_with_a_key(mixed, call):
    code, _, error = call("worker", mixed, "--port", 0, "--host", "0.0.0.0")  # it binds, and never listens
    assert code == 2 and "needs a key; set STRATA_WORKER_KEY" in error


def test_a_model_without_experts_has_no_worker(tiny_models, call):
    assert "has no experts" in call("worker", tiny_models("qwen35").gguf, "--port", 0)[2]
