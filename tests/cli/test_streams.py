"""Standard streams that are full, closed, or hold no text."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from strata_triton.cli import texts
from tests.support.command import ROOT


def in_a_shell(redirected):
    return subprocess.run(
        f"'{sys.executable}' -m strata_triton {redirected}", shell=True, cwd=ROOT, capture_output=True
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux's full device")
@pytest.mark.parametrize("line", ["--version", "serve --help", "plan MODEL --device cpu"])
def test_a_full_disk_under_stdout(line, tiny):
    done = in_a_shell(line.replace("MODEL", str(tiny.gguf)) + " > /dev/full")
    assert done.returncode == 2 and b"Traceback" not in done.stderr and b"Exception" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(b"error: cannot write the output: No space left on device; ")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux's full device")
def test_closed_streams_and_a_full_stderr():
    assert in_a_shell("generate m.gguf <&- >&-").stderr.startswith(b"error: the prompt is empty")
    assert in_a_shell("dance 2> /dev/full").returncode == 2


@pytest.mark.parametrize("command", ["generate MODEL", "perplexity MODEL -", "chat MODEL --device cpu"])
@pytest.mark.parametrize(
    ("data", "message"),
    [(b"caf\xe9\n", "is not UTF-8 at byte 3"), (b"h\0i\0\n", "holds NUL bytes"), (b"x" * 100, "is longer than")],
)
def test_bytes_that_are_no_text_on_stdin(command, data, message, call, tiny, monkeypatch):
    monkeypatch.setattr(texts, "_MOST_BYTES", 99)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    code, out, err = call(*command.replace("MODEL", str(tiny.gguf)).split())
    assert (code, out, err.count("error")) == (2, "", 1) and f"standard input {message}" in err.splitlines()[-1]
