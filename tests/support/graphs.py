"""Without a GPU, a thread that pauses at each graph break stands in for the pieces of a graph.

It runs the work anew at each replay, so it cannot see a host value that a real graph would have frozen.
"""

import contextlib
import functools
import queue
import threading
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strata_triton import device as devices
from strata_triton.device import graphs
from strata_triton.runtime.experts.decode import CachedDecode
from strata_triton.runtime.experts.manager import ExpertManager


class _NoAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if _storages(result) - _storages((arguments, keywords)):
            raise AssertionError(f"{function} allocates off the capture stream, so an XPU graph would not own it")
        return result


def _storages(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


@contextlib.contextmanager
def capturing():
    """Refuses an allocation on a side stream, as long as it lasts."""

    @contextlib.contextmanager
    def current(stream, after=None, unguarded=devices.SideStream.current):
        with unguarded(stream, after), _NoAllocations():
            yield

    with mock.patch.object(devices.SideStream, "current", current):
        yield


_recording = threading.Lock()  # a worker may be a thread, and `capturing` patches a class
_repeats = weakref.WeakKeyDictionary()


def _repeatable(decode, *arguments, compute=CachedDecode._rows):
    """A thread cannot go back, so it notes how to repeat the one kind of piece that is ever launched twice."""
    rows, decode = compute(decode, *arguments), weakref.proxy(decode)
    _repeats[threading.current_thread()] = lambda: rows.values.copy_(compute(decode, *arguments).values)
    return rows


class _Pieces:
    def __init__(self, work):
        self._work, self._go = work, queue.Queue()

    def first(self):
        self._go.put(False)  # ends the thread of a replay that has failed
        go, paused = self._go, self._paused = queue.Queue(), queue.Queue()
        self._last = 0

        def pause():
            paused.put(None)
            if not go.get(timeout=60):
                raise SystemExit

        def run():
            try:
                self._work(graphs._RecordedBreaks(pause))
                paused.put(None)
            except BaseException as error:
                paused.put(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()
        self._wait()

    def later(self, index):
        if index == self._last:
            _repeats[self._thread]()
            return
        self._last = index
        self._go.put(True)
        self._wait()

    def _wait(self):
        if error := self._paused.get(timeout=60):
            raise error


def record(work, device, memory):
    """Stands in for `graphs._record`."""
    cuts = []
    breaks, pieces = graphs._RecordedBreaks(lambda: cuts.append(1)), _Pieces(work)
    with _recording, capturing():
        work(breaks)
    later = [functools.partial(pieces.later, index) for index in range(1, 1 + len(cuts))]
    return [pieces.first, *later] if cuts else [lambda: work(devices.EAGER)], breaks


def pretend_graphs(monkeypatch):
    if not devices.gpus():
        monkeypatch.setattr(devices, "has_graphs", lambda device: True)
        monkeypatch.setattr(graphs, "_new_memory", lambda device: None)
        monkeypatch.setattr(graphs, "_record", record)
        monkeypatch.setattr(CachedDecode, "_rows", _repeatable)
        monkeypatch.setattr(ExpertManager, "waits_for_host", lambda *arguments: False)


def around_recording(monkeypatch, wrapper):
    """Have `wrapper(record, work)` make each recording, on a GPU or after `pretend_graphs`."""
    inner = graphs._record
    monkeypatch.setattr(graphs, "_record", lambda work, *rest: wrapper(lambda: inner(work, *rest), work))


def capture_on(device, monkeypatch, on_creation):
    """Send every graph to a stand-in card. `on_creation` gets each one's work, as an eager run."""
    create = devices.PiecewiseGraph.__init__

    def on_the_card(graph, work, _, name=""):
        create(graph, work, device, name)
        on_creation(graph.run)

    monkeypatch.setattr(devices.PiecewiseGraph, "__init__", on_the_card)
