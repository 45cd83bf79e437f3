"""The piecewise graph: device work that is captured once, checked against an eager run, and then replayed."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import torch

from ..support.errors import StrataError, reason_for
from . import vendor
from .memory import is_out_of_memory, release_cached
from .streams import synchronize

_log = logging.getLogger(__name__)

Work = Callable[[], None]
_Arguments = ParamSpec("_Arguments")


class GraphBreaks:
    """How work says where the host must step in, which no graph can hold. In an eager run it steps in at once."""

    def on_host(self, function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
        """Wrap a function, so that calling it is a graph break. Every replay repeats that call, with its arguments."""
        return function

    def hand_off(self, function: Callable[Concatenate[Work | None, _Arguments], None]) -> Callable[_Arguments, None]:
        """As `on_host`, but the function first gets the next piece, to launch once or more. An eager run gives None."""
        return functools.partial(function, None)


EAGER = GraphBreaks()


class _RecordedBreaks(GraphBreaks):
    def __init__(self, start_next_piece: Work) -> None:
        self._start_next_piece = start_next_piece
        self._calls: list[tuple[Callable[..., None], bool, tuple[Any, ...]]] = []

    def _record(self, function: Callable[..., None], launches_piece: bool, *arguments: Any) -> None:
        self._calls.append((function, launches_piece, arguments))
        self._start_next_piece()

    def on_host(self, function: Callable[..., None]) -> Callable[..., None]:
        return functools.partial(self._record, function, False)

    def hand_off(self, function: Callable[..., None]) -> Callable[..., None]:
        return functools.partial(self._record, function, True)

    def between(self, pieces: Sequence[Work]) -> list[Work]:
        """Return the steps of a replay: the pieces, with the host's calls between them."""
        steps = [pieces[0]]
        for (function, launches_piece, arguments), piece in zip(self._calls, pieces[1:], strict=True):
            if launches_piece:
                steps.append(functools.partial(function, piece, *arguments))
            else:
                steps += [functools.partial(function, *arguments), piece]
        return steps


class PiecewiseGraph:
    """`run()` does some work on a device: by replaying its graphs once `capture` has succeeded, and else eagerly.

    The work is recorded as one graph, or as one piece between each two of its graph breaks. It must read its inputs
    from tensors that stay where they are, since a value on the host is frozen into the graph.
    """

    def __init__(self, work: Callable[[GraphBreaks], None], device: torch.device, name: str = "") -> None:
        """If the work has a `name`, a failed capture is reported in a warning."""
        self._work, self._device, self._name = work, device, name
        self._memory: Any = None
        self.run: Work = functools.partial(work, EAGER)
        self.pieces = 0
        self.fault = ""  # why a GPU runs it eagerly

    def capture(
        self,
        trial: Callable[[Work], object],
        *,
        warm_up: bool = True,
        quiesce: Work | None = None,
        memory_of: PiecewiseGraph | None = None,
    ) -> bool:
        """Record the work, and return whether `run` now replays it.

        `trial` runs what it is given and returns the results, which must be equal for a replay and an eager run: on
        XPU, Triton's launches may escape the recording. `warm_up` first runs the work eagerly, since no kernel can
        be compiled during a capture. `quiesce` then ends whatever other threads are doing for that run. Graphs that
        share the `memory_of` one another must not be replayed at once.
        """
        if has_graphs(self._device):
            if warm_up:
                self.run()
            if quiesce:
                quiesce()
            self._memory = memory_of._memory if memory_of else _new_memory(self._device)
            self.fault = self._try_to_capture(trial)
        elif self._device.type != "cpu":
            self.fault = f"torch {torch.__version__} has no XPU graphs, which came with 2.11"
        if self.fault and self._name:
            _log.warning("%s on %s runs eagerly, which is slower: %s", self._name, self._device, self.fault)
        return self.pieces > 0

    def _try_to_capture(self, trial: Callable[[Work], object]) -> str:
        pieces = None
        try:
            pieces, breaks = _record(self._work, self._device, self._memory)
            replay = functools.partial(_replay, breaks.between(pieces))
            if trial(replay) != trial(self.run):
                return "a replayed graph differs from an eager run"
        except Exception as error:
            if is_out_of_memory(error) or (pieces and isinstance(error, StrataError)):  # an eager run would fail too
                raise
            return f"a graph cannot be captured ({reason_for(error)})"
        self.run, self.pieces = replay, len(pieces)
        return ""


def _replay(steps: Sequence[Work]) -> None:
    for step in steps:
        step()


def graph_class(device: torch.device) -> Any:
    return getattr(vendor.api(device), "XPUGraph" if device.type == "xpu" else "CUDAGraph", None)


def has_graphs(device: torch.device) -> bool:
    return device.type != "cpu" and graph_class(device) is not None


def _new_memory(device: torch.device) -> tuple[Any, Any]:
    """Make a memory pool, and the stream to capture on: torch reuses a block only on the stream that freed it."""
    release_cached(device)  # a pool cannot use the blocks that torch keeps for eager work
    return vendor.api(device).graph_pool_handle(), vendor.api(device).Stream(device)


def _record(
    work: Callable[[GraphBreaks], None], device: torch.device, memory: tuple[Any, Any]
) -> tuple[list[Work], _RecordedBreaks]:
    api, (pool, stream), graphs = vendor.api(device), memory, list[Any]()
    # By default, CUDA fails a capture if another thread uses the card meanwhile.
    options = {"capture_error_mode": "thread_local"} if device.type == "cuda" else {}

    def start_next_piece() -> None:
        if graphs:
            graphs[-1].capture_end()
        graphs.append(graph_class(device)())
        graphs[-1].capture_begin(pool=pool, **options)

    synchronize(device)
    previous, breaks = api.current_stream(device), _RecordedBreaks(start_next_piece)
    try:
        api.set_stream(stream)
        start_next_piece()
        try:
            work(breaks)
        finally:
            graphs[-1].capture_end()
    finally:
        api.set_stream(previous)
    return [graph.replay for graph in graphs], breaks
