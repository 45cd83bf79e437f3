"""Processes that share a folder lose nothing, and a killed one leaves nothing half written."""

import errno
import os
import runpy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numba
import pytest
import torch

import strata_triton as st
from strata_triton.device.phases import TimedChunk
from strata_triton.kernels.cpu import compiling
from strata_triton.kernels.parity.check import Verdict
from strata_triton.kernels.parity.ledger import Ledger
from strata_triton.kernels.parity.weights import Expand
from strata_triton.kernels.tiles import Tile
from strata_triton.kernels.tuning import table
from strata_triton.kernels.tuning.problems import DECODE_STEPS, Measurement, Problem, Product
from strata_triton.modelfile import convert as conversion
from strata_triton.runtime.timeline import Timeline
from strata_triton.support import files
from strata_triton.support.files import replacing, taking_turns
from tests.support.processes import PATIENCE, kill_in, run_together

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
CPU, KEY = torch.device("cpu"), table.Key("d", "1", "3.6.0")


@pytest.fixture(params=["nameless", "named"])
def leftovers(request, monkeypatch, tmp_path):
    """Each way to write in turn. The files that a kill leaves for the next run to clear."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        return 1
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("the file system has no nameless files")
    return 0


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


def result(rows):
    return {Problem(Product(("Q4_0",), rows, 64), DECODE_STEPS): {"matvec": Measurement(Tile(1, 8, 16, 4), 2.0, 1e-3)}}


def test_threads_that_replace_one_file_do_not_mix(leftovers, tmp_path):
    path, meeting = tmp_path / ("n" * 250), threading.Barrier(2, timeout=PATIENCE)

    def work(letter):
        with replacing(path) as partial:
            partial.write_text(letter)
            meeting.wait()
            assert partial.read_text() == letter

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, "ab"))
    assert path.read_text() in ("a", "b") and names_in(tmp_path) == [path.name]


def test_clearing_up_spares_a_live_writer_and_other_files(leftovers, tmp_path):
    (tmp_path / ".theirs.part").touch()

    def work(index, meet):
        if index:
            meet()
        with replacing(tmp_path / str(index)) as partial:
            partial.write_text("whole")
            if not index:
                meet()
            meet()

    run_together(work)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        ".theirs.part": "",
        "0": "whole",
        "1": "whole",
    }


def test_a_new_file_has_the_usual_permissions(leftovers, tmp_path):
    (tmp_path / "usual").touch()
    write(tmp_path / "ours", "")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize(("call", "code"), [("link", errno.EPERM), ("fsync", errno.EINVAL)])
def test_a_file_system_that_lacks_a_call(call, code, tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, refuse)
    write(tmp_path / "file", "whole")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "whole"}


def test_a_kill_just_before_the_renaming_is_cleared_up_by_the_next_writer(leftovers, tmp_path):
    write(path := tmp_path / "file", "old")
    kill_in(lambda: write(path, "new"), Path, "replace")
    assert (path.read_text(), len(names_in(tmp_path))) == ("old", 2)
    write(tmp_path / "other", "")
    assert names_in(tmp_path) == ["file", "other"]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_conversion(name, leftovers, tiny, tmp_path):
    def convert():
        conversion.convert(str(tiny.checkpoint), tmp_path / "m.gguf", "f16")

    kill_in(convert, gguf.GGUFWriter, "write_tensor_data", getattr(signal, name, None))
    assert len(names_in(tmp_path)) == leftovers and not (tmp_path / "m.gguf").exists()
    convert()
    assert names_in(tmp_path) == ["m.gguf"] and (tmp_path / "m.gguf").read_bytes() == tiny.gguf.read_bytes()


def test_a_conversion_keeps_a_file_that_appeared_meanwhile(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_write", lambda *arguments: (tmp_path / "m.gguf").write_text("theirs"))
    with pytest.raises(st.StrataError, match="--force"):
        conversion.convert(str(tiny.checkpoint), tmp_path / "m.gguf", "f16")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_a_killed_tuner_leaves_the_old_results_and_no_lock(leftovers):
    table.add(KEY, result(1))
    kill_in(lambda: table.add(KEY, result(2)), os, "fsync")
    assert (table.stored(KEY), len(names_in(KEY.path.parent))) == (result(1), 1 + leftovers)
    table.add(KEY, result(3))
    assert (table.stored(KEY), names_in(KEY.path.parent)) == (result(1) | result(3), [KEY.path.name])


def test_two_processes_keep_each_others_tuning_and_checks():
    sizes = range(32, 32 * 17, 32)

    def work(index, meet):
        ledger = Ledger(CPU)
        for size in sizes[index::2]:
            meet()
            table.add(KEY, result(size))
            meet()
            ledger.add({Expand("F32", size): Verdict(0.0)})

    run_together(work)
    assert sorted(problem.product.rows for problem in table.stored(KEY)) == list(sizes)
    assert [Ledger(CPU).get(Expand("F32", size)) for size in sizes] == [Verdict(0.0)] * len(sizes)


def test_a_lock_that_is_never_given_up_is_reported(monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0)
    with taking_turns(KEY.path.parent), ThreadPoolExecutor(1) as other:
        with pytest.raises(st.StrataError, match=r"another process keeps .*tuning\.lock locked"):
            other.submit(table.add, KEY, {}).result()


def test_a_trace_is_written_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "trace")
    Timeline(tmp_path / "link").add(TimedChunk("chunk", 0.0, []))
    assert (tmp_path / "link").is_symlink() and "traceEvents" in (tmp_path / "trace").read_text()


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Gives a function as a new process would have it, from a package folder of its own."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    compiling._warn_uncached.cache_clear()
    (tmp_path / "source.py").write_text("def twice(x):\n    return x + x\n")
    return lambda: runpy.run_path(str(tmp_path / "source.py"), run_name="builtins")["twice"]


def test_two_processes_that_cache_one_kernel_for_different_types(fresh):
    values = [3, 0.25]

    def work(index, meet):
        twice, replace = compiling.kernel()(fresh()), os.replace
        os.replace = lambda *names: (meet(), replace(*names))  # each has seen the cache without the other's entry
        assert twice(values[index]) == 2 * values[index]

    run_together(work)
    twice = compiling.kernel()(fresh())
    assert ([twice(value) for value in values], twice.stats.cache_hits.total()) == ([6, 0.5], 2)


def test_a_damaged_kernel_is_compiled_again(fresh, tmp_path):
    def compiled():
        return compiling.c_function(fresh(), numba.int64(numba.int64))

    compiled()
    (entry,) = (tmp_path / "__pycache__").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert [(twice.ctypes(4), twice.cache_hits) for twice in (compiled(), compiled())] == [(8, 0), (8, 1)]


@pytest.mark.parametrize("has_home", [True, False])
def test_kernels_of_a_package_that_cannot_be_written(has_home, fresh, tmp_path, monkeypatch, caplog):
    (tmp_path / "__pycache__").touch()  # permissions would not stop root
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / ("home" if has_home else "__pycache__")))
    assert compiling.kernel()(fresh())(4) == 8
    assert (len(list(tmp_path.rglob("*.nbc"))), "NUMBA_CACHE_DIR" in caplog.text) == (has_home, not has_home)


def test_kernels_run_on_a_full_disk(fresh, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert compiling.kernel()(fresh())(4) == 8
    assert "No space left" in caplog.text
