"""A layer of a stepped window: the card publishes, then both compute, and the card adds the CPU's sums."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ... import device as devices
from ...kernels.cpu import pool, workers
from ...kernels.expert_shape import address_of
from ...kernels.mailbox import COPY_LIST_ROWS, HEAD_WORDS, MailboxShape, checksum
from ...kernels.matrices import DECODE_ROWS
from ...kernels.scaled import Results
from ...kernels.slot_table import Integers, SlotTable
from ...models.layers import Target
from ...models.memory import Sequencer
from ...models.tensors import ModelTensors
from ...support import host
from ...support.errors import DeviceError, ModelFileError
from ..cache.ring import Ring
from ..cache.slots import listed
from ..experts import Ending
from ..needs import Needs
from ..options import LoadOptions
from .background import Background
from .crew import Crew
from .helper import Helper


class _Buffer:
    """Ordinary pinned memory. If kernels cannot reach that, they use a twin on the card, which is copied."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, reachable: bool) -> None:
        self.host = devices.host_buffer(shape, dtype, device).zero_()
        reachable &= device.type == "cpu" or self.host.is_pinned()
        self.twin = None if reachable else self.host.to(device, copy=True)
        self.address = torch.tensor([address_of(self.host if self.twin is None else self.twin)], device=device)


def _host_tables(needs: Needs, tensors: ModelTensors, host_pointers: Integers) -> torch.Tensor:
    """[layers, 3, experts + 1]: the pinned bytes, or else those in the mapped file."""
    tables, every = (
        np.zeros((len(host_pointers), 3, host_pointers.shape[1] + 1), np.int64),
        np.arange(host_pointers.shape[1]),
    )
    for own, home, shape, layer in zip(tables, host_pointers, needs.shapes, tensors.blocks, strict=True):
        for table, part, tensor in zip(own, shape.parts, layer.experts, strict=True):
            table[:-1] = np.where(
                home, home + part.raw_offset, tensor.data.ctypes.data + every * tensor.data.strides[0]
            )
    return torch.from_numpy(tables)


def usual_workers(device: torch.device) -> int:
    """One for each core. If no SMT siblings show, as in many virtual machines, the helper and driver need some."""
    cores = workers.physical_cores()
    return cores if device.type == "cpu" or host.siblings() else max(cores * 3 // 4, 1)


class SteppedWindow:
    def __init__(
        self, target: Target, needs: Needs, tensors: ModelTensors, options: LoadOptions, slot_table: SlotTable,
        host_pointers: Integers, on_device: Sequence[bool], rings: tuple[Ring, Ring],
    ) -> None:  # fmt: skip
        """`on_device` marks the layers whose misses kernels fetch. For the others there is a ring for each thread."""
        config, device = needs.config, target.device
        self._target, self._needs, self._directory, self._on_device = target, needs, slot_table, on_device
        self._tensors, self._ring, self.file_bytes = tensors, rings[0], 0
        self._shape = shape = MailboxShape(config.top_k, config.width, len(slot_table.missed))
        self._mailbox = _Buffer(shape.rows, torch.int32, device, any(on_device))
        self._sums = _Buffer((DECODE_ROWS, config.width), torch.float32, device, any(on_device))
        self._rows = self._mailbox.host.numpy()
        self._orders = (
            self._rows[:COPY_LIST_ROWS, HEAD_WORDS:][:, : 6 * shape.copy_list].view(np.int64).reshape(2, 3, -1)
        )
        layers = [
            own.matrices(tables)
            for own, tables in zip(needs.shapes, _host_tables(needs, tensors, host_pointers), strict=True)
        ]
        self._background = Background(target, needs.shapes, slot_table, on_device, rings[1])
        self._drained = devices.Fence(device)
        self._adopt: devices.Work | None = None

        to_sibling = options.switch("pipe_helper_sibling") and device.type != "cpu"
        self._helper = Helper(to_sibling) if options.switch("verify_pipe") else None
        threads = min(options.threads or usual_workers(device), os.cpu_count() or 1)
        self._pool = pool.ExpertPool(
            layers, host_pointers == 0, target.exact, shape, self._rows, self._sums.host.numpy(), threads
        )
        self._crew = Crew(self._pool.assist, threads - 1)
        self.catch_up()
        self.compute(0, np.zeros(1, np.int64))  # so that no reply waits for the compiler

    def compute(self, layer: int, experts: Integers) -> None:
        """As for one token of a window, to time it."""
        words = self._rows[COPY_LIST_ROWS, HEAD_WORDS:][: self._shape.token_words]
        words.view(np.float32)[:] = 1  # zeros would give subnormal scales, which are slow
        words[: self._shape.used], words[: len(experts)] = self._needs.config.experts, experts
        self._rows[COPY_LIST_ROWS, 0] = checksum(words, layer)
        self._crew.wake()
        self._checked(self._pool.serve(layer, 1, pool.Handover()), layer)

    def run(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, sequencer: Sequencer,
        on_card: Callable[[], Results], ending: Ending,
    ) -> torch.Tensor:  # fmt: skip
        """After `admit`. `on_card` gives the rows of the experts that the card has."""
        backend, mailbox, sums, tokens, results = self._target.backend, self._mailbox, self._sums, len(x), []
        backend.publish(x, ids, routing_weights, self._directory, layer, mailbox.address)
        if mailbox.twin is not None:
            mailbox.host[: COPY_LIST_ROWS + tokens].copy_(mailbox.twin[: COPY_LIST_ROWS + tokens], non_blocking=True)

        def step_in(start_card: devices.Work) -> None:
            self._step_in(layer, tokens, start_card)
            if ending.wait:
                ending.wait()

        sequencer.beside(lambda: results.append(on_card()), step_in)
        if sums.twin is not None:
            sums.twin[:tokens].copy_(sums.host[:tokens], non_blocking=True)
        backend.collect(routed := ending.total(results[0]), sums.address)
        return routed

    def _step_in(self, layer: int, tokens: int, start_card: devices.Work) -> None:
        def until_drained() -> None:
            if self._adopt:
                self._adopt()
                self._adopt = None
            self._drained.renew()
            if self._on_device[layer]:
                start_card()
            self._background.send()
            self._drained.synchronize()

        def afterwards() -> None:
            if not pool.accept_rows(self._rows, 0, COPY_LIST_ROWS, 6 * self._shape.copy_list, layer):
                self._checked(pool.DAMAGED, layer)
            self._background.note(layer, self._orders[1])
            if not self._on_device[layer]:
                experts, targets = listed(self._orders[0].copy())
                self._ring.deliver(layer, experts % self._needs.config.experts, targets)
                start_card()

        handover = pool.Handover()
        if self._helper is None:
            until_drained()
            afterwards()
        else:
            handover = self._helper.post(until_drained, afterwards)
        outcome = self._pool.serve(layer, tokens, handover)
        if self._helper:
            self._helper.check()
        self.file_bytes += self._checked(outcome, layer) * self._needs.shapes[layer].file_bytes

    def _checked(self, outcome: int, layer: int) -> int:
        if outcome == pool.DAMAGED:
            raise DeviceError(
                f"what {self._target.device} sent the CPU in layer {layer} fails its checksum; "
                "update the driver, or load the model with cpu_share 0"
            )
        if outcome == pool.UNREADABLE:
            file = self._tensors.blocks[layer].experts[0].mapped.file
            file.check()
            raise ModelFileError(f"cannot read layer {layer}'s experts in {file.path}; check the disk, and try again")
        return outcome

    def catch_up(self) -> None:
        """Before each step, which may be another thread's."""
        self._background.catch_up()
        self._crew.wake()
        if self._helper:
            self._adopt = devices.stream_adopter(self._target.device)
            self._helper.follow()

    def send_off(self) -> None:
        self._background.send()

    def abandon(self) -> None:
        """After a failure, before anything else."""
        if self._helper:
            self._helper.drain()
        self._background.abandon()
        devices.synchronize(self._target.device)
        self._ring = self._ring.renewed()
        self._rows[:] = 0

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        self._crew.close()
        self._background.close()
