"""Work that is captured once and then replayed, as one graph or as a series."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..support.errors import reason_for
from . import vendor
from .memory import is_out_of_memory
from .streams import synchronize

Work = Callable[[], None]


class Captured(NamedTuple):
    run: Work  # a graph's replay, or else the work itself
    fault: str = ""  # why a GPU has no graph of it


def graph_class(device: torch.device) -> Any:
    return getattr(vendor.api(device), "XPUGraph" if device.type == "xpu" else "CUDAGraph", None)


def _capture_options(device: torch.device) -> dict[str, str]:
    """By default, CUDA fails a capture if another thread uses the card meanwhile."""
    return {"capture_error_mode": "thread_local"} if device.type == "cuda" else {}


def capture(work: Work, device: torch.device, is_faithful: Callable[[Work], bool]) -> Captured:
    """`work` as a graph, if `is_faithful` accepts its replay: on XPU, Triton's launches may escape the recording."""
    if device.type == "cpu":
        return Captured(work)
    if (graph_type := graph_class(device)) is None:
        return Captured(work, f"torch {torch.__version__} has no XPU graphs, which came with 2.11")
    work()  # so that its kernels are compiled
    synchronize(device)
    api = vendor.api(device)
    previous = api.current_stream(device)
    try:
        graph = graph_type()
        with api.graph(graph, stream=api.Stream(device), **_capture_options(device)):
            work()
        faithful = is_faithful(graph.replay)
    except Exception as error:
        api.set_stream(previous)  # torch leaves its own one current when a capture fails
        if is_out_of_memory(error):
            raise
        return Captured(work, f"a graph cannot be captured ({reason_for(error)})")
    return Captured(graph.replay) if faithful else Captured(work, "a replayed graph differs from an eager run")


def has_graphs(device: torch.device) -> bool:
    return device.type != "cpu" and graph_class(device) is not None


class SegmentRecorder:
    """Captures work as a series of graphs. All share their memory, so no two series may be replayed at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, vendor.api(device)
        self._pool, self._stream = self._api.graph_pool_handle(), self._api.Stream(device)
        self._graphs: list[Any] = []

    def _begin(self) -> None:
        self._graphs.append(graph_class(self._device)())
        self._graphs[-1].capture_begin(pool=self._pool, **_capture_options(self._device))

    def cut(self) -> None:
        """For the work to call, where one graph is to end and the next to begin."""
        self._graphs[-1].capture_end()
        self._begin()

    def record(self, work: Work) -> tuple[list[Work], str]:
        """The graphs' replays, or else why there are none. The work's kernels must be compiled."""
        synchronize(self._device)
        previous, self._graphs = self._api.current_stream(self._device), []
        try:
            self._api.set_stream(self._stream)
            self._begin()
            try:
                work()
            finally:
                self._graphs[-1].capture_end()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return [], f"a graph cannot be captured ({reason_for(error)})"
        finally:
            self._api.set_stream(previous)
        return [graph.replay for graph in self._graphs], ""
