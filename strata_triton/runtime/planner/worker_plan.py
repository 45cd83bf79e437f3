"""A worker's own planning: what it can offer, and where it keeps the share that it is then given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from ...kernels.matrices import DECODE_ROWS
from ...options import LoadOptions
from ...support.errors import DeviceError
from ...support.sizes import GIB, size_text
from .card_room import empty_peer
from .cards import Card
from .machine import Machine
from .needs import Needs
from .one_card import budget_of, fill_ram, fit, headroom_of
from .plan import Plan
from .speeds import Speeds

_BUFFER_BYTES = GIB  # of RAM, for its messages and read buffers


def measure_card(device: torch.device, options: LoadOptions, with_ram: bool) -> Card:
    """Measure a worker's device. `with_ram` is for a worker on a machine of its own, which offers its RAM too."""
    machine = Machine.of(device)
    card = Card(machine, budget_of(options, machine)[0], Speeds.of(machine))
    if not with_ram:
        return card
    ram = max(machine.ram.free - headroom_of(options, machine) - _BUFFER_BYTES, 0)
    ram = ram if options.ram is None else min(options.ram, ram)
    if machine.shares_ram and options.vram is None:  # its RAM is its only tier
        return card._replace(size=min(ram, card.size or 0))
    return card._replace(ram=ram)


def plan_share(
    needs: Needs, options: LoadOptions, card: Card, counts: Sequence[int], prefill: int, rows: int
) -> Plan | None:
    """Plan an expert cache for so many of each layer's experts, or return None if the card holds them all."""
    room, size = empty_peer(needs, card.machine, card.size or 0, prefill, 0).room, needs.slot_bytes(counts)
    if size <= room:
        return None
    if not card.ram:
        raise DeviceError(
            f"its share takes {size_text(size)}, but only {size_text(max(room, 0))} are free for it on "
            f"{card.machine.name}; close what else uses that"
        )
    tokens, sequences = max(prefill, DECODE_ROWS + 1), max(rows, 1)
    options = replace(
        options, context=tokens, prefill=tokens, parallel=sequences, draft=None, prefix_cache=0, ram=card.ram
    )
    own = needs.of_a_worker([needs.config.experts - count for count in counts])
    plan = fit(own, options, card.machine)
    return fill_ram(plan, options) if plan.pools else None
