"""Checks of the expert cache's kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ... import device as devices
from ...support.ggml_types import BY_NAME
from ..expert_shape import CopyList, ExpertShape, Part, address_of, addresses_in
from ..formats.layouts import GROUP, layout_of
from ..gpu import exchange
from ..gpu.admission import admit
from ..gpu.fetching import copy_experts, fetch
from ..gpu.repack import repack_reference
from ..mailbox import MailboxShape
from ..matrices import DECODE_ROWS
from ..reference import admission
from ..reference import exchange as exchange_reference
from ..slot_table import (
    ABSENT,
    COUNTERS,
    FIRST_TICK,
    HALF_LIFE,
    ONLY_COPY,
    SHARE,
    WHOLE,
    LayerSlots,
    Serving,
    SlotTable,
    Split,
    copy_list_length,
    slot_keys,
)
from .check import Case, Check, normal, paired

_DECODE_STEPS = [
    (0, 1, Serving.HOST, Split()), (1, 1 + DECODE_ROWS, Serving.SHARED, Split(WHOLE // 3, 2 * WHOLE)),
    (0, 3, Serving.KERNELS, Split(WHOLE, WHOLE)), (9, 11, Serving.SHARED, Split(WHOLE, WHOLE // 2)),
    (9, 10, Serving.SHARED, Split(WHOLE // 2, 9 * WHOLE)), (8, 16, Serving.HOST, Split(WHOLE, WHOLE)),
    (12, 16, Serving.SHARED, Split(WHOLE, WHOLE)), (5, 9, Serving.KERNELS, Split()),
    (13, 14, Serving.SHARED, Split(3 * WHOLE // 4, WHOLE, rounds=True)),
]  # fmt: skip


def _last_and_first(sources: torch.Tensor, targets: torch.Tensor) -> CopyList:
    """Make a copy list from the last and the first of three rows to the first two."""
    packed = CopyList.packed(addresses_in(sources)[[2, 0]], addresses_in(targets)[:2])
    return CopyList(*torch.from_numpy(packed).to(targets.device))


@dataclass(frozen=True)
class CopyExperts(Check):
    @classmethod
    def of(cls, copy_list: CopyList, size: int, from_host: bool) -> Check:
        return cls()

    def __str__(self) -> str:
        return "copy of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        raw = torch.from_numpy(rng.integers(256, size=(3, 128 * 2001), dtype=np.uint8))

        def kernels() -> list[torch.Tensor]:
            held, copies = raw.to(device), torch.zeros_like(raw, device=device)
            copy_experts(_last_and_first(held, copies), raw.shape[1], True)
            return [copies.cpu()]

        return Case(kernels, lambda: [torch.stack([raw[2], raw[0], torch.zeros_like(raw[0])])])


@dataclass(frozen=True)
class Fetch(Check):
    kind: str
    columns: int
    pinned: bool = False  # the source; a model's own binaries are checked without that risk

    @classmethod
    def of(cls, copy_list: CopyList, part: Part, from_host: bool, *rest: object, **named: object) -> Check:
        return cls(part.kind.name, part.columns)

    def __str__(self) -> str:
        return f"fetch {self.kind}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        kind, layout = BY_NAME[self.kind], layout_of(self.kind)
        shape = ExpertShape.of([(kind, rows, self.columns) for rows in (8, 24, 8)], repacked=True)
        raw, (_, part, after) = (
            torch.from_numpy(rng.integers(256, size=(3, shape.raw_bytes), dtype=np.uint8)),
            shape.parts,
        )

        def kernels() -> list[torch.Tensor]:
            slots = torch.zeros(3, shape.slot_bytes, dtype=torch.uint8, device=device)
            source = devices.HostPages(raw.numel(), device) if self.pinned else None
            held = source.lock().view_as(raw).copy_(raw) if source else raw.to(device)
            fetch(_last_and_first(held, slots), part, self.pinned)
            return [slots.cpu()]

        def reference() -> list[torch.Tensor]:
            rows = raw[[2, 0], part.raw_offset : after.raw_offset].unflatten(1, (part.rows, -1))
            strips = repack_reference(rows, layout, kind.size_of([GROUP * layout.block_groups]))
            slots = torch.zeros(3, shape.slot_bytes, dtype=torch.uint8)
            slots[:2, part.slot_offset : after.slot_offset] = strips.view(2, -1)
            return [slots]

        return Case(kernels, reference)


@dataclass(frozen=True)
class Admit(Check):
    """Decode steps of each length on two layers: one pool outlasts a scan of the kernel, and one overflows."""

    experts: int
    used: int
    listed: int = 0  # the length of a copy list; by default, that for steps of STEP_ROWS

    @classmethod
    def of(cls, ids: torch.Tensor, slot_table: SlotTable, layer_slots: LayerSlots, serving: Serving) -> Check:
        return cls(len(slot_table.slots) // len(slot_table.tables), ids.shape[1], len(slot_table.missed))

    def __str__(self) -> str:
        return "cache admission"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        experts, pools, routes = self.experts, (self.used + 1, 2100), DECODE_ROWS * self.used
        layers, copy_list = 2 + -(-pools[1] // experts), self.listed or copy_list_length(experts, self.used)
        heats = FIRST_TICK + rng.integers(-9 * HALF_LIFE, 4 * HALF_LIFE, layers * experts)
        owners, slots = np.full(sum(pools), ABSENT), np.full(layers * experts, ABSENT)
        owners[pools[0] + 2 :] = experts + rng.permutation((layers - 1) * experts)[: pools[1] - 2]
        slots[owners[owners != ABSENT]] = np.flatnonzero(owners != ABSENT)

        def addresses(*shape: int) -> np.ndarray:
            return rng.integers(-(1 << 62), 1 << 62, shape)

        marks = rng.integers(ONLY_COPY + 1, size=len(slots))
        host_pointers = np.where(rng.random(len(slots)) < 0.4, marks, addresses(len(slots)))
        keys = slot_keys(
            np.where(owners == ABSENT, ABSENT, heats[owners]), np.arange(len(owners)), host_pointers[owners]
        )
        counters = np.array([FIRST_TICK] + [0] * (COUNTERS - 1))
        fields = (
            addresses(layers, 3, experts + experts % 2), host_pointers, slots, heats, addresses(len(owners)),
            owners, keys, addresses(routes), counters, *np.zeros((3, copy_list), np.int64),
            np.zeros((layers, 3, copy_list), np.int64),
        )  # fmt: skip
        both_layers = LayerSlots(0, 0, pools[0], 16, 48, False), LayerSlots(1, pools[0], sum(pools), 32, 64, True)
        chosen = rng.random((2 * DECODE_ROWS, experts)).argsort(1)[:, : self.used].astype(np.int32)
        chosen[2::5, 0] = -1

        def run_steps(step: Callable[..., None], ids: torch.Tensor, slot_table: SlotTable) -> torch.Tensor:
            listed = []
            for (first, end, serving, split), layer_slots in itertools.product(_DECODE_STEPS, both_layers):
                slot_table.counters[SHARE:].copy_(torch.tensor(split))
                step(ids[first:end].clone(), slot_table, layer_slots, serving)
                listed.append(torch.cat([*slot_table.copy_list, slot_table.later[layer_slots.layer].flatten()]))
            return torch.cat(listed)

        given = [torch.from_numpy(chosen), SlotTable(*map(torch.from_numpy, fields))]
        kernel, reference = partial(run_steps, admit), partial(run_steps, admission.admit)
        return paired(kernel, reference, device, given, lambda result, after: [result, *vars(after[1]).values()])


def _by_address(operation: Callable[..., None]) -> Callable[..., None]:
    """Wrap an operation whose last argument is a buffer's address, so that it takes the buffer itself."""
    return lambda *arguments: operation(
        *arguments[:-1], torch.tensor([address_of(arguments[-1])], device=arguments[-1].device)
    )


@dataclass(frozen=True)
class Publish(Check):
    experts: int
    used: int
    width: int
    listed: int = 0  # the length of a copy list; by default, that for steps of STEP_ROWS

    @classmethod
    def of(
        cls, x: torch.Tensor, ids: torch.Tensor, routing_weights: object, slot_table: SlotTable, *rest: object
    ) -> Check:
        return cls(len(slot_table.slots) // len(slot_table.tables), ids.shape[1], x.shape[1], len(slot_table.missed))

    def __str__(self) -> str:
        return "routes for the CPU"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        experts, shape = (
            self.experts,
            MailboxShape(self.used, self.width, self.listed or copy_list_length(self.experts, self.used)),
        )
        tables, unused = rng.integers(2, size=(2, 3, experts + experts % 2)), np.zeros((8, 2 * experts), np.int64)
        now, *later = rng.integers(1 << 62, size=(3, 3, shape.copy_list))
        slot_table = SlotTable(*map(torch.from_numpy, (tables, *unused, *now, np.stack(later))))
        ids = torch.from_numpy(rng.integers(experts, size=(3, self.used), dtype=np.int32))
        ids[1, 0] = -1
        mailbox = torch.zeros(shape.rows, dtype=torch.int32)
        arguments = normal(rng, 3, self.width), ids, normal(rng, 3, self.used), slot_table, 1, mailbox
        return paired(
            _by_address(exchange.publish), _by_address(exchange_reference.publish),
            device, arguments, lambda _, given: [given[-1]],
        )  # fmt: skip


@dataclass(frozen=True)
class Collect(Check):
    @classmethod
    def of(cls, routed: torch.Tensor, sums: torch.Tensor) -> Check:
        return cls()

    def __str__(self) -> str:
        return "results of the CPU"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        return paired(
            _by_address(exchange.collect), _by_address(exchange_reference.collect),
            device, tuple(normal(rng, 2, 3, 300)), lambda _, given: [given[0]],
        )  # fmt: skip
