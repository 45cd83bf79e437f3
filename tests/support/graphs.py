"""Without a GPU, a thread that pauses at each cut stands in for a series of graphs."""

import contextlib
import queue
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strata_triton import device as devices
from strata_triton.runtime.cache import CachedExperts
from strata_triton.runtime.cards.holding import HeldExperts
from strata_triton.runtime.experts import AllResident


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

    def run(stream, work, after=None, unguarded=devices.SideStream.run):
        with _NoAllocations():
            return unguarded(stream, work, after)

    with mock.patch.object(devices.SideStream, "run", run):
        yield


def capture(work, device, is_faithful):
    with capturing():
        work()
    return devices.Captured(work)


class Recorder:
    def __init__(self, device):
        self.cut, self._on_cut = lambda: self._on_cut(), None

    def record(self, work):
        cuts, go, paused = [], queue.Queue(), queue.Queue()
        self._on_cut = lambda: cuts.append(1)
        with capturing():
            work()

        def first():
            self._on_cut = lambda: (paused.put(1), go.get(timeout=60))
            threading.Thread(target=lambda: (work(), paused.put(1)), daemon=True).start()
            paused.get(timeout=60)

        return [first] + [lambda: (go.put(1), paused.get(timeout=60))] * len(cuts), ""


def pretend_graphs(monkeypatch):
    if not devices.gpus():
        monkeypatch.setattr(devices, "has_graphs", lambda device: True)
        monkeypatch.setattr(devices, "capture", capture)
        monkeypatch.setattr(devices, "SegmentRecorder", Recorder)
        for placement in (AllResident, CachedExperts, HeldExperts):
            monkeypatch.setattr(placement, "waits_for_host", lambda *arguments: False)
