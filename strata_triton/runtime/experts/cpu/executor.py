"""The CPU's part of a decode step: the card publishes a layer's routes, both compute, and the card adds the sums.

The routes come in the mailbox, a pinned buffer with a checksum for each row. Its first rows hold two copy lists: the
misses that the card needs now, and those that it wants to have later.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable

import numpy as np
import torch

from .... import device as devices
from ....kernels.cpu import pool, workers
from ....kernels.expert_shape import address_of
from ....kernels.mailbox import COPY_LIST_ROWS, HEAD_WORDS, MailboxShape, checksum
from ....kernels.matrices import STEP_ROWS
from ....kernels.slot_table import Integers, SlotTable
from ....models.batch import ForwardBatch, Routes
from ....models.layers.base import Backend
from ....options import LoadOptions
from ....support import host
from ....support.errors import DeviceError
from ...counters import Counters
from ..store import ExpertStore
from .background import BackgroundCopies
from .launcher import Launcher
from .threads import WorkerThreads


class _SharedBuffer:
    """Pinned memory that both sides use. If kernels cannot reach it, they use a mirror on the card, which is copied."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, reachable: bool) -> None:
        self.host = devices.host_buffer(shape, dtype, device).zero_()
        reachable &= device.type == "cpu" or self.host.is_pinned()
        self.mirror = None if reachable else self.host.to(device, copy=True)
        self.address = torch.tensor([address_of(self.host if self.mirror is None else self.mirror)], device=device)


def usual_workers(device: torch.device) -> int:
    """Return one worker for each core. Without SMT siblings, as in many virtual machines, a large host keeps some."""
    cores = workers.physical_cores()
    return cores if device.type == "cpu" or host.siblings() else max(cores * 3 // 4, min(cores, 8))


def thread_count(options: LoadOptions, device: torch.device) -> int:
    return min(options.threads or usual_workers(device), os.cpu_count() or 1)


class CpuExecutor:
    """No kernel waits for the host, and the host reads only what a finished piece of the graph has written."""

    def __init__(
        self,
        backend: Backend,
        options: LoadOptions,
        table: SlotTable,
        store: ExpertStore,
        deliver: Callable[[int, Integers, devices.Work | None], None],
        counters: Counters,
    ) -> None:
        """`deliver` copies the cold misses of a layer's copy list."""
        config, device = store.needs.config, backend.device
        self._backend, self._table, self._store = backend, table, store
        self._deliver = deliver
        self._shape = shape = MailboxShape(config.top_k, config.width, len(table.missed))
        self._mailbox = _SharedBuffer(shape.rows, torch.int32, device, store.kernels_read_ram)
        self._sums = _SharedBuffer((STEP_ROWS, config.width), torch.float32, device, store.kernels_read_ram)
        self._rows = self._mailbox.host.numpy()
        words = self._rows[:COPY_LIST_ROWS, HEAD_WORDS:][:, : 6 * shape.copy_list]
        self._needed_now, self._wanted_later = words.view(np.int64).reshape(2, 3, -1)  # the two copy lists
        self._background = BackgroundCopies(backend, table, store, counters)
        self._published, self._handover = devices.Fence(device), pool.Handover()
        self._arrived = 0.0  # when this layer's mailbox did
        self.seconds, self.experts = 0.0, 0  # of this step's work, in the layers that have met no cold miss

        # Without a sibling to run on, the launcher takes a worker's core, and was measured to cost time.
        has_launcher = bool(host.siblings()) if options.verify_pipe is None else options.verify_pipe
        self._launcher = Launcher(options.pipe_helper_sibling and device.type != "cpu") if has_launcher else None
        tables, threads = torch.from_numpy(store.cpu_tables), thread_count(options, device)
        layers = [store.matrices(layer, table) for layer, table in enumerate(tables)]
        self._pool = pool.ExpertPool(layers, backend.exact, self._shape, self._rows, self._sums.host.numpy(), threads)
        self._threads = WorkerThreads(self._pool.assist, threads - 1)

    def compute(self, layer: int, experts: Integers) -> None:
        """Compute some experts in RAM for one made-up token, for the caller to time."""
        words, config = self._rows[COPY_LIST_ROWS, HEAD_WORDS:][: self._shape.token_words], self._store.needs.config
        words.view(np.float32)[:] = 1  # zeros would give subnormal scales, which are slow
        words[: config.top_k], words[: len(experts)] = config.experts, experts
        self._rows[COPY_LIST_ROWS, 0] = checksum(words, layer)
        self._threads.wake()
        self._check(self._pool.serve(layer, 1, pool.Handover()), layer)

    def submit(self, routes: Routes, batch: ForwardBatch) -> None:
        """Publish the routes that `admit` has left to the CPU. The card's own experts must be queued next."""
        mailbox, rows = self._mailbox, COPY_LIST_ROWS + len(routes.x)
        self._backend.kernels.publish(routes.x, routes.ids, routes.weights, self._table, routes.layer, mailbox.address)
        if mailbox.mirror is not None:
            mailbox.host[:rows].copy_(mailbox.mirror[:rows], non_blocking=True)
        batch.breaks.hand_off(self._start)(routes.layer)

    def _start(self, launch_card: devices.Work | None, layer: int) -> None:
        """Get the card going and wait for the mailbox, on the launcher's thread if the card's work is a graph."""
        first = functools.partial(self._await_mailbox, launch_card)
        if self._launcher and launch_card:
            self._handover = self._launcher.post(first, functools.partial(self._serve_card, layer, launch_card))
        else:
            self._handover = pool.Handover()
            first()
            self._serve_card(layer, launch_card)

    def _await_mailbox(self, launch_card: devices.Work | None) -> None:
        self._published.renew()
        if launch_card:
            launch_card()
        self._background.send()
        self._published.synchronize()
        self._arrived = time.perf_counter()

    def _serve_card(self, layer: int, launch_card: devices.Work | None) -> None:
        """Read the copy lists, and have the card's cold misses delivered."""
        if not pool.accept_rows(self._rows, 0, COPY_LIST_ROWS, 6 * self._shape.copy_list, layer):
            self._check(pool.DAMAGED, layer)
        self._background.note(layer, self._wanted_later)
        self._deliver(layer, self._needed_now, launch_card)

    def wait(self, layer: int, tokens: int) -> None:
        """Compute the published routes. The calling thread is one of the workers."""
        self._threads.wake()  # they fall asleep during a long wait for the disk or the bus
        outcome = self._pool.serve(layer, tokens, self._handover)
        if outcome > 0 and self._needed_now[0, 0] == self._needed_now[0, 1]:
            self.seconds, self.experts = self.seconds + time.perf_counter() - self._arrived, self.experts + outcome
        if self._launcher:
            self._launcher.check()
        self._check(outcome, layer)

    def add_to(self, values: torch.Tensor) -> None:
        if self._sums.mirror is not None:
            self._sums.mirror[: len(values)].copy_(self._sums.host[: len(values)], non_blocking=True)
        self._backend.kernels.collect(values, self._sums.address)

    def _check(self, outcome: int, layer: int) -> None:
        """Raise if the pool's outcome is a fault, and not the number of experts that it has computed."""
        if outcome == pool.DAMAGED:
            raise DeviceError(
                f"what {self._backend.device} sent the CPU in layer {layer} fails its checksum; "
                "update the driver, or load the model with cpu_share 0"
            )

    def catch_up(self) -> None:
        """Make later work on the current stream wait for the background copies."""
        self._background.catch_up()

    def wake(self) -> None:
        """Get ready for a step, which may run on another thread than the last."""
        self._threads.wake()
        self.seconds, self.experts = 0.0, 0
        if self._launcher:
            self._launcher.follow(devices.stream_adopter(self._backend.device))

    def after_launch(self) -> None:
        """Start the last layer's background copies."""
        self._background.send()

    def abandon(self) -> None:
        """Wait for all that a failed step has started, and forget it."""
        if self._launcher:
            self._launcher.drain()
        self._background.abandon()
        devices.synchronize(self._backend.device)
        self._rows[:] = 0

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._threads.close()
        self._background.close()
