"""Without a GPU, a thread that pauses at each cut stands in for a series of graphs."""

import queue
import threading

from strata_triton import device as devices
from strata_triton.runtime.cache import CachedExperts
from strata_triton.runtime.cards.holding import HeldExperts
from strata_triton.runtime.experts import AllResident


class Recorder:
    def __init__(self, device):
        self.cut, self._on_cut = lambda: self._on_cut(), None

    def record(self, work):
        cuts, go, paused = [], queue.Queue(), queue.Queue()
        self._on_cut = lambda: cuts.append(1)
        work()

        def first():
            self._on_cut = lambda: (paused.put(1), go.get(timeout=60))
            threading.Thread(target=lambda: (work(), paused.put(1)), daemon=True).start()
            paused.get(timeout=60)

        return [first] + [lambda: (go.put(1), paused.get(timeout=60))] * len(cuts), ""


def pretend_graphs(monkeypatch):
    if not devices.gpus():
        monkeypatch.setattr(devices, "has_graphs", lambda device: True)
        monkeypatch.setattr(devices, "SegmentRecorder", Recorder)
        for placement in (AllResident, CachedExperts, HeldExperts):
            monkeypatch.setattr(placement, "waits_for_host", lambda *arguments: False)
