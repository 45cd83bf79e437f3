"""The server when its log, its file, its descriptors or its clients fail it."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

import strata_triton as st
from strata_triton.server import connections
from strata_triton.support import progress
from strata_triton.text.tokenizer import Tokenizer
from tests.support.command import ROOT
from tests.support.serving import Served, serving
from tests.support.talking import HELLO, Gate

TEXT, GOOD = "/v1/completions", {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("error", [BrokenPipeError, OSError, ValueError])
def test_progress_that_cannot_be_written_fails_no_request(error, is_terminal, served, monkeypatch):
    class Broken:
        writes = 0

        def write(self, text=""):
            self.writes += 1
            raise error

        flush, isatty = write, lambda self: is_terminal

    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(served.llm.engine, "_shows_progress", True)
    monkeypatch.setattr(sys, "stderr", stream := Broken())
    assert served.ask(TEXT, GOOD | {"prompt": f"{error} {is_terminal}"})[0] == 200 and stream.writes


def test_health_fails_once_the_file_is_overwritten(contents, tmp_path):
    path = contents.write(tmp_path / "secret.gguf")
    with st.load(path, device="cpu") as llm, serving(llm) as served:
        assert served.ask("/health")[0] == 200
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        status, body, _ = served.ask("/health")
    assert status == 503 and "file has changed" in str(body) and "secret" not in str(body)


def test_health_fails_for_as_long_as_the_engine_does(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.llm.engine.speculator, "propose", None)
        assert [served.ask(TEXT, GOOD)[0], served.ask("/health")[0], served.ask("/health")[0]] == [500, 503, 503]
    assert served.ask("/health")[0] == 200


def test_a_request_that_never_arrives_is_closed_but_a_slow_reply_is_not(served, monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.3)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    gate = Gate(monkeypatch, served.llm.engine, "step")
    with contextlib.closing(served.send(TEXT, GOOD)) as slow, contextlib.ExitStack() as stack:
        stack.callback(gate.let_through)
        starts = [b"", head[:9], head + b"{", whole + head]
        stalled = [stack.enter_context(socket.create_connection(("127.0.0.1", served.port), 30)) for _ in starts]
        for connection, start in zip(stalled, starts, strict=True):
            connection.sendall(start)
        assert [connection.makefile("rb").read()[:12] for connection in stalled] == [b"", b"", b"", b"HTTP/1.1 200"]
        gate.let_through()
        assert slow.getresponse().status == 200


@pytest.mark.parametrize("unit", ["the fox ", "?", "<|im_end|>"])
def test_a_prompt_far_beyond_the_context_is_not_tokenized_whole(unit, served, monkeypatch):
    lengths, encode = [], Tokenizer.encode_marked
    monkeypatch.setattr(Tokenizer, "encode_marked", lambda self, text: lengths.append(len(text)) or encode(self, text))
    text = unit * ((2 << 20) // len(unit))
    for path, body in [
        (TEXT, {"prompt": text}),
        ("/v1/chat/completions", {"messages": [HELLO[0] | {"content": text}]}),
    ]:
        assert served.ask(path, body)[1]["error"]["code"] == "context_length_exceeded"
    assert sum(lengths) < len(text) / 4


def test_a_refusals_log_line_has_its_reason_on_that_line(served, caplog):
    with caplog.at_level(logging.INFO, "strata_triton"):
        served.ask(TEXT, {"prompt": "a", "top_p": 2})
        served.ask("/a%0Ab")
        served.ask("/health", None, {"Host": "other.test"})
    value, route, host = caplog.messages
    assert value == "[400] POST '/v1/completions': top_p: Input should be less than or equal to 1"
    assert "there is no GET /a\\nb" in route and "--allow-host" in host


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a running process's limits")
def test_the_command_survives_a_lack_of_descriptors_and_a_stalled_log_and_closes_on_a_hangup(tiny, tmp_path):
    import resource

    command = [sys.executable, "-m", "strata_triton", "serve", tiny.gguf, "--device", "cpu", "--port", "0"]
    command += ["--save-expert-profile", profile := tmp_path / "profile"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    (tmp_path / "uvloop.py").touch()  # uvicorn would choose it, and fail
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, bufsize=0) as child:
        try:
            port = next(int(found[1]) for line in child.stderr if (found := re.search(rb"Serving .*:(\d+)", line)))
            served, limits = Served(None, None, port), resource.prlimit(child.pid, resource.RLIMIT_NOFILE)
            assert served.ask(TEXT, GOOD)[0] == 200
            resource.prlimit(child.pid, resource.RLIMIT_NOFILE, (64, limits[1]))
            with contextlib.ExitStack() as stack:
                for _ in range(80):
                    stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                time.sleep(1.2)  # asyncio tries again after a second
            assert served.ask("/nowhere")[0] == 404
            lines = [child.stderr.readline()]
            while b"/nowhere" not in lines[-1]:
                lines.append(child.stderr.readline())
            assert sum(b"must wait" in line for line in lines) == 1 and len(lines) < 5

            for _ in range(300):  # nobody reads the log now, and these overfill its pipe
                assert served.ask("/" + "a" * 200)[0] == 404
            child.stderr.close()
            assert served.ask(TEXT, GOOD)[0] == 200
            child.send_signal(signal.SIGHUP)
            assert child.wait(60) == 0 and profile.exists()
        finally:
            child.kill()
