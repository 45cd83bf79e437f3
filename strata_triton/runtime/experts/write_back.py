"""Write experts back from their slots to RAM, on a stream of its own, while decode goes on."""

from __future__ import annotations

import concurrent.futures
import functools
from concurrent.futures import Future

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, ExpertShape, address_of, addresses_in
from ...kernels.slot_table import Integers
from ...models.layers.base import Backend
from ...support.threads import ThreadPool
from .store import ExpertStore

_LISTED = 256  # experts of one shape, in one replay


def _unpack(backend: Backend, shape: ExpertShape, copy_list: CopyList, to_host: bool) -> None:
    for part in shape.fetched_parts:
        backend.kernels.write_back(copy_list, part, to_host)


def _unpack_all(backend: Backend, shapes: list[ExpertShape], lists: torch.Tensor, breaks: devices.GraphBreaks) -> None:
    for shape, copy_list in zip(shapes, lists, strict=True):
        _unpack(backend, shape, CopyList(*copy_list), to_host=True)


class WriteBack:
    """A graph writes to pinned buffers, with a launch for each shape. A thread serves those that no kernel reaches."""

    def __init__(self, backend: Backend, store: ExpertStore) -> None:
        self._backend, self._store, device = backend, store, backend.device
        self._shapes = list(dict.fromkeys(store.needs.shapes))
        self._shape_of = np.array([self._shapes.index(shape) for shape in store.needs.shapes])
        self._stream = devices.SideStream(device)
        self._staging = torch.empty(store.needs.staging_bytes, dtype=torch.uint8, device=device)
        self._lists = torch.zeros(len(self._shapes), 3, _LISTED, dtype=torch.int64, device=device)
        work = functools.partial(_unpack_all, backend, self._shapes, self._lists)
        self.graph = devices.PiecewiseGraph(work, device, "the writing back of experts")
        self._thread = ThreadPool(1, "writer")
        self._staged: list[Future[None]] = []

    def capture(self) -> None:
        if self._store.kernels_read_ram:
            self.graph.capture(self._trial)

    def _trial(self, run: devices.Work) -> bytes:
        """Write some bytes back as an expert of each shape, and return the results."""
        device, size = self._backend.device, self._store.needs.largest_expert
        slot = self._staging[:size].copy_(torch.from_numpy(np.arange(size).astype(np.uint8)))
        rows = devices.host_buffer((len(self._shapes), size), torch.uint8, device).zero_()
        self._upload(np.arange(len(rows)), np.full(len(rows), address_of(slot)), addresses_in(rows))
        run()
        devices.synchronize(device)
        self._lists.zero_()
        return rows.numpy().tobytes()

    def _upload(self, shapes: Integers, slots: Integers, targets: Integers) -> Integers:
        """Give the graph as many of these experts as its lists hold, and return the indices of the others."""
        lists, left = np.zeros(self._lists.shape, np.int64), []
        for shape, (count, sources, places) in enumerate(lists):
            listed = np.flatnonzero(shapes == shape)
            count[0] = size = min(len(listed), _LISTED)
            sources[:size], places[:size] = slots[listed[:size]], targets[listed[:size]]
            left.append(listed[size:])
        devices.send(lists, self._backend.device, self._lists)
        return np.concatenate(left)

    def start(self, layers: Integers, slots: Integers, buffers: Integers) -> None:
        """Start copying experts of these layers from the slots at these addresses, which must stay as they are."""
        ram, shapes = self._store.ram, self._shape_of[layers]
        by_kernel = ram.is_pinned[buffers] & self._store.kernels_read_ram
        left = np.flatnonzero(by_kernel)
        with self._stream.current():
            while len(left):
                left = left[self._upload(shapes[left], slots[left], ram.addresses[buffers[left]])]
                self.graph.run()
        if not by_kernel.all():
            self._staged.append(self._thread.submit(self._stage, *(a[~by_kernel] for a in (shapes, slots, buffers))))

    def _stage(self, shapes: Integers, slots: Integers, buffers: Integers) -> None:
        with self._stream.current():
            for index, shape in enumerate(self._shapes):
                listed, most = np.flatnonzero(shapes == index), len(self._staging) // shape.raw_bytes
                for first in range(0, len(listed), most):
                    part = listed[first : first + most]
                    rows = self._staging[: len(part) * shape.raw_bytes].view(len(part), -1)
                    packed = devices.send(CopyList.packed(slots[part], addresses_in(rows)), self._backend.device)
                    _unpack(self._backend, shape, CopyList(*packed), to_host=False)
                    self._store.ram.receive(buffers[part], rows, np.arange(len(part)))

    def wait(self) -> None:
        """Wait until all that has been started is in RAM."""
        while self._staged:
            self._staged.pop().result()
        self._stream.synchronize()

    def abandon(self) -> None:
        """Wait for the copies that have started, whatever becomes of them."""
        concurrent.futures.wait([self._thread.submit(lambda: None)])
        self._staged.clear()
        self._stream.synchronize()

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.synchronize()
