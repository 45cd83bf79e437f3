import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import cli
from strata_triton import device as devices
from strata_triton.device import vendor
from strata_triton.runtime.experts.profile import ExpertProfiles
from strata_triton.support import settings
from tests.support.files import Contents
from tests.support.hub import running_hub
from tests.support.machine import Machine
from tests.support.workers import use_threads
from tests.support.xpu import stand_in

_HF_HOME = os.environ.get("HF_HOME") or str(
    Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
)
BEST = devices.resolve("auto")
if BEST.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    from tests.support import interpreter

    interpreter.speed_up()


def pytest_collection_modifyitems(items):
    """The wheel's test is long. Near the end, it would leave the other workers waiting."""
    items.sort(key=lambda item: item.path.name != "test_release.py")


def pytest_collection_finish():
    """Each full collection would walk all that has been imported, which takes half a second."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report leaks at the exit


@functools.lru_cache(2)
def _settings(interpret, environment):
    """They follow the environment, which a test may change at any time. Reading all of it takes too long."""
    return dataclasses.replace(settings.read(), interpret=interpret)


def _choose_backend(monkeypatch, name):
    interpret = name == "triton" and BEST.type == "cpu"
    monkeypatch.setattr(settings, "current", lambda: _settings(interpret, tuple(os.environ._data.items())))
    return BEST if name == "triton" else torch.device("cpu")


@pytest.fixture(autouse=True)
def _numba_unless_asked(monkeypatch):
    _choose_backend(monkeypatch, "numba")


@pytest.fixture(autouse=True)
def _one_thread_unless_asked(request, monkeypatch):
    """Waking a thread takes longer than a tiny model's kernel. The kernels' own tests, and real models, get all."""
    from strata_triton.kernels.cpu import workers

    use = workers.use
    if request.path.parent.name != "kernels" and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(workers, "use", lambda threads: use(threads or 1))
    workers.use(None)


@pytest.fixture(autouse=True)
def _no_switches_and_no_stored_tuning(monkeypatch, tmp_path_factory):
    """A test sets a switch with `monkeypatch.setenv`. The models' cache stays where it was."""
    from strata_triton.kernels.tuning import choosing

    for name in [name for name in os.environ if name.startswith("STRATA_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", _HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    choosing._set_aside.clear()
    choosing.forget()


@pytest.fixture(autouse=True)
def _each_load_starts_afresh(request, monkeypatch):
    """A test's loads share a cache folder. Only those that ask for `learning` find a profile there."""
    if "learning" not in request.fixturenames:
        monkeypatch.setattr(ExpertProfiles, "learned", lambda profiles: None)


@pytest.fixture(autouse=True)
def _unseeded_replies_repeat(monkeypatch):
    """They differ from each other, but not from run to run. Else one would now and then draw the end token too soon."""
    seeds, default_rng = itertools.count(1 << 32), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: default_rng(next(seeds) if seed is None else seed))


@pytest.fixture(autouse=True)
def _workers_on_threads(request, monkeypatch):
    if "real_processes" not in request.fixturenames:
        use_threads(monkeypatch)


@pytest.fixture
def real_processes():
    """A test that asks for this gets its peers as users do."""


@pytest.fixture
def learning():
    """The folder of the learned profiles."""
    return settings.current().cache / "profiles"


@pytest.fixture(params=["numba", "triton"])
def device(request, monkeypatch, _numba_unless_asked):
    """Each backend in turn. Triton runs on the GPU if there is one, and otherwise in its interpreter."""
    return _choose_backend(monkeypatch, request.param)


@pytest.fixture
def triton_device(monkeypatch, _numba_unless_asked):
    return _choose_backend(monkeypatch, "triton")


@pytest.fixture
def xpu(monkeypatch):
    """Call it with some cards to make them the machine's only GPUs. It returns the stand-in's state."""

    def install(*cards):
        api, state = stand_in(*cards)
        monkeypatch.setattr(vendor, "_api", {"xpu": api, "cuda": stand_in()[0]}.get)
        devices.family.cache_clear()
        return state

    yield install
    devices.family.cache_clear()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def call(monkeypatch, capsys):
    """The command in this process: its exit code, stdout and stderr."""
    log = logging.getLogger("strata_triton")
    monkeypatch.setattr(log, "handlers", [])

    def run(*arguments):
        capsys.readouterr()  # what other fixtures printed
        monkeypatch.setattr(sys, "argv", ["strata-triton", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    yield run
    log.setLevel(logging.NOTSET)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "home", monkeypatch) as running:
        yield running


class Tiny(NamedTuple):
    checkpoint: Path | None
    gguf: Path
    reference: torch.nn.Module


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    from strata_triton.modelfile.convert import convert
    from tests.support.checkpoints import write_checkpoint
    from tests.support.families import FORMS, write_family
    from tests.support.hybrids import HYBRIDS, write_hybrid

    @functools.cache
    def build(architecture):
        """It also takes the name of one of `FORMS`."""
        folder = tmp_path_factory.mktemp(architecture)
        if architecture in FORMS:
            return Tiny(None, folder / "tiny.gguf", write_family(architecture, folder / "tiny.gguf"))
        if architecture in HYBRIDS:
            return Tiny(None, folder / "tiny.gguf", write_hybrid(folder, architecture))
        reference = write_checkpoint(folder / "checkpoint", architecture)
        convert(str(folder / "checkpoint"), folder / "tiny.gguf", "f16")
        return Tiny(folder / "checkpoint", folder / "tiny.gguf", reference)

    return build


@pytest.fixture
def tiny(tiny_models):
    return tiny_models("qwen3moe")


@pytest.fixture
def contents(tiny):
    """The tiny model's keys and tensors, to change and write again."""
    return Contents.read(tiny.gguf)


@pytest.fixture(scope="session")
def talkers(tiny_models, tmp_path_factory):
    """By form of tool call: the tiny model, loaded once, with a template and tags like the real models'."""
    from tests.support.talking import write_talker

    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(form):
            path = write_talker(tiny_models("qwen3moe").gguf, tmp_path_factory.mktemp("talker") / f"{form}.gguf", form)
            with pytest.MonkeyPatch.context() as patch:
                _choose_backend(patch, "numba")
                return stack.enter_context(st.load(path, device="cpu", precision="exact", prefill=64, threads=1))

        yield load


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    from tests.support.placement import write_mixed

    return write_mixed(tmp_path_factory.mktemp("mixed") / "mixed.gguf")


class Headed(NamedTuple):
    gguf: Path  # the tiny hybrid with an MTP block
    tiny: Tiny
    head: object


@pytest.fixture(scope="session")
def headed_models(tiny_models, tmp_path_factory):
    from tests.support.hybrids import Head

    @functools.cache
    def build(architecture):
        tiny = tiny_models(architecture)
        head, path = Head.beside(tiny.reference, architecture), tmp_path_factory.mktemp("headed") / "headed.gguf"
        return Headed(head.contents(Contents.read(tiny.gguf)).write(path), tiny, head)

    return build
