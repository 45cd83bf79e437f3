"""Every example in the README and the docs, on a tiny model."""

import argparse
import asyncio
import contextlib
import importlib
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from strata_triton.modelfile import hub as hub_models
from strata_triton.runtime.worker.server import WorkerServer
from strata_triton.server.running import Server
from strata_triton.support import settings
from tests.support.command import ROOT
from tests.support.serving import serving

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEFAULT_URL = "http://127.0.0.1:8080"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += [line[2:] for block in blocks(page, "text") for line in block.splitlines() if line.startswith("$ ")]
    return [shlex.split(command, comments=True) for line in lines for command in line.split(" && ")]


class ParsedError(Exception):
    pass


class User:
    """Has a method for each program that the examples start."""

    def __init__(self, call, url, patch):
        self._call, self.url, self._patch = call, url, patch

    def strata_triton(self, command, *words):
        words = [re.sub(r"^(xpu:\d(@.*)?|tcp://.*)$", "cpu", word) for word in words if word not in ("<", "story.txt")]
        with self._patch.context() as patch:
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
            if command == "autotune":  # on Triton, but without the minutes of measuring
                patch.setattr(settings, "current", settings.read)
                words += ["--time-limit", "1e-6"]
            elif command == "serve":  # it starts, and stops at once
                patch.setattr(Server, "main_loop", lambda server: asyncio.sleep(0))
                words += ["--port", "0"]
            elif command == "worker":  # likewise
                patch.setattr(WorkerServer, "serve", lambda server, listener: None)
                words += ["--host", "127.0.0.1", "--port", "0"]
            elif command in ("generate", "chat"):
                words += ["--max-tokens", "3"]
            elif command == "bench":
                words += ["--prompt", "16", "--decode", "2", "--settle", "0"]
            elif command == "doctor":
                words += ["--device", "cpu"]
            code, _, err = self._call(command, *words)
        assert code == 0, err

    def export(self, assignment):
        self._patch.setenv(*assignment.split("=", 1))

    def curl(self, url, *words):
        reply = subprocess.check_output(["curl", "--noproxy", "*", "-sf", url.replace(DEFAULT_URL, self.url), *words])
        assert json.loads(reply)["choices"]

    def python(self, script, *words):
        def parse(*given, parse_all=argparse.ArgumentParser.parse_known_args):
            raise ParsedError(parse_all(*given)[1])

        with self._patch.context() as patch:
            patch.syspath_prepend(ROOT / "perf")
            patch.setattr(sys, "argv", [script, *words])
            patch.setattr(argparse.ArgumentParser, "parse_known_args", parse)
            with pytest.raises(ParsedError) as parsed:
                importlib.import_module(script.removeprefix("perf/").removesuffix(".py")).main()
        if passed_on := parsed.value.args[0]:
            assert script == "perf/soak.py"
            self.strata_triton("plan", words[0], *passed_on)

    def make(self, *targets):
        subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)

    def pip(self, command, package, *words):
        known = re.findall(r"^(\w+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
        extras = re.fullmatch(r"torch|\.(?:\[(.*)\])?", package)[1]
        assert command == "install" and set(extras.split(",") if extras else ()) <= set(known)

    def llama_build(self, mode, *words):
        usage = (ROOT / "perf/llama_build.sh").read_text()
        assert len(re.search(rf"llama_build.sh \S*{mode}\S* ((?:[A-Z]+ )+)", usage)[1].split()) == len(words)


@pytest.fixture
def user(call, tiny, talkers, headed_models, tmp_path, monkeypatch, page, hub):
    """In a folder with the files that the examples name."""
    llm, model = talkers("granite"), talkers("granite").path
    monkeypatch.chdir(tmp_path)
    if page.name == "drafting.md":
        model = headed_models("qwen4exp").tiny.gguf
    for name in ("model.gguf", "flash-next.gguf"):
        (tmp_path / name).symlink_to(model)
    for name in ("mtp-head.gguf", "q4.gguf"):
        (tmp_path / name).symlink_to(headed_models("qwen4exp").gguf)
    hub.repo = "owner/repo" if page.name == "choosing.md" else "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF"
    hub.files = {"m-IQ2_XS.gguf": model, "m-IQ3_S.gguf": model}
    for name in ("text.txt", "typical.txt"):
        (tmp_path / name).write_text("the quick brown fox")
    np.save("ids.npy", np.arange(4096) % 300)
    monkeypatch.setattr(hub_models, "download_checkpoint", lambda *_: tiny.checkpoint)
    with contextlib.ExitStack() as stack:
        yield User(call, stack.enter_context(serving(llm)).url if page.name == "server.md" else None, monkeypatch)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) or blocks(page, "python")], ids=lambda p: p.name
)
def test_the_examples_run(page, user):
    for program, *words in commands(page):
        getattr(user, Path(program).stem.replace("-", "_"))(*words)
    names = {}
    for block in blocks(page, "python"):
        exec(block.replace(DEFAULT_URL, user.url) if DEFAULT_URL in block else block, names)


def test_no_example_is_in_a_language_that_is_passed_over():
    fences = [re.findall(r"^```(\w*)$", page.read_text(encoding="utf-8"), re.MULTILINE)[::2] for page in PAGES]
    assert {language for languages in fences for language in languages} <= {"python", "sh", "text", "json"}
    assert all(json.loads(block) for page in PAGES for block in blocks(page, "json"))


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (name or page.name)
            assert target.is_file(), page
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
