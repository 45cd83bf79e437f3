"""Copies of experts that the CPU has computed, so that the cache adapts at any share. No window waits for its own."""

from __future__ import annotations

import concurrent.futures
import functools
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, ExpertShape, address_of
from ...kernels.slot_table import Integers, SlotTable
from ...models.layers import Target
from ...support import host
from ..cache.ring import Ring
from ..cache.slots import listed

_log = logging.getLogger(__name__)


def _fetch(target: Target, shape: ExpertShape, copy_list: CopyList) -> None:
    for part in shape.fetched_parts:
        target.backend.fetch(copy_list, part, True, background=True)


class Background:
    def __init__(
        self,
        target: Target,
        shapes: Sequence[ExpertShape],
        slot_table: SlotTable,
        on_device: Sequence[bool],
        ring: Ring,
    ) -> None:
        """Kernels fetch for the layers that are `on_device`. The others go through the ring, on a thread."""
        self._device, self._ring, self._stream = target.device, ring, devices.SideStream(target.device)
        self._each = len(slot_table.slots) // len(shapes)
        self._fetches: dict[int, devices.Work] = {
            layer: functools.partial(_fetch, target, shape, CopyList(*slot_table.later[layer]))
            for layer, shape in enumerate(shapes)
            if on_device[layer]
        }
        self._copier = ThreadPoolExecutor(1, "strata_triton-follow", host.confine, (set(),))
        self._noted: tuple[int, Integers] | None = None
        self._copies: list[Future[object]] = []
        self._sent: devices.Fence | None = None
        if self._fetches and self._device.type != "cpu" and devices.has_graphs(self._device):
            self._capture(slot_table, shapes)

    def _capture(self, slot_table: SlotTable, shapes: Sequence[ExpertShape]) -> None:
        """Launched one by one, they would take longer than the segment that the host is waiting for."""
        recorder, (layer, eager) = devices.SegmentRecorder(self._device), next(iter(self._fetches.items()))
        copies = torch.zeros(2, shapes[layer].slot_bytes, dtype=torch.uint8, device=self._device)

        def every_layer() -> None:
            for index, fetch in enumerate(self._fetches.values()):
                if index:
                    recorder.cut()
                fetch()

        graphs, fault = recorder.record(every_layer)
        host_pointers = slot_table.host_pointers[layer * self._each :][: self._each].cpu().numpy()
        for copy, run in zip(copies, [eager, *graphs], strict=False):
            order = CopyList.packed(host_pointers[host_pointers != 0][:1], np.array([address_of(copy)]))
            slot_table.later[layer, :, :2] = torch.from_numpy(order)
            run()
        slot_table.later.zero_()
        if fault or not torch.equal(*copies):
            _log.warning("background copies start eagerly, which is slower: %s", fault or "their graphs copy wrongly")
        else:
            self._fetches = dict(zip(self._fetches, graphs, strict=True))

    def note(self, layer: int, copy_list: Integers) -> None:
        """They are sent later, when the host has time to spare."""
        if copy_list[0, 0]:
            self._noted = layer, copy_list.copy()

    def send(self) -> None:
        if self._noted is None:
            return
        (layer, copy_list), self._noted = self._noted, None
        if layer in self._fetches:
            self._sent = self._stream.run(self._fetches[layer])
        else:
            self._copies.append(self._copier.submit(self._deliver, layer, *listed(copy_list)))

    def _deliver(self, layer: int, experts: Integers, targets: Integers) -> None:
        with devices.using(self._device):
            self._stream.run(lambda: self._ring.deliver(layer, experts % self._each, targets))

    def catch_up(self) -> None:
        """Later work on this stream finds all the copies in place."""
        self.send()
        for copy in self._copies:
            copy.result()
        if self._copies:
            self._sent, self._copies = self._stream.run(lambda: None), []
        if self._sent:
            self._sent.wait()
            self._sent = None

    def abandon(self) -> None:
        """Wait for the copies that have started, whatever becomes of them."""
        concurrent.futures.wait([self._copier.submit(lambda: None)])
        self._stream.synchronize()
        self._noted, self._sent, self._copies = None, None, []
        self._ring = self._ring.renewed()

    def close(self) -> None:
        self._copier.shutdown()
        self._stream.synchronize()
