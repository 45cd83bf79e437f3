"""What a further card has left for experts, once its driver and its buffers have their room."""

from __future__ import annotations

from ...support.errors import DeviceError
from ...support.sizes import MIB, size_text
from .cards import Card
from .machine import Machine
from .needs import Needs
from .plan import PeerPlan, Plan

_ROUNDING = 2 * MIB  # of each layer's allocation on a GPU
_SMALL_BYTES = 64 * MIB  # there, for tables, a peer's decode steps and graphs, and the test of direct copies


def overhead(needs: Needs, machine: Machine, is_started: bool) -> tuple[int, int]:
    """Return the bytes of a card's driver, unless this process has started that, and those of its small buffers."""
    buffers = _SMALL_BYTES + _ROUNDING * needs.layers if machine.on_gpu else 0
    return (0 if is_started else machine.driver_bytes), buffers


def check_size(needs: Needs, card: Card, role: str, size: int | None, is_started: bool) -> None:
    least = sum(overhead(needs, card.machine, is_started)) + min(shape.raw_bytes for shape in needs.shapes)
    if size is not None and size < least:
        remedy = (
            "raise its size" if size == card.size else "close what else uses it, or lower vram if it is the main card"
        )
        raise DeviceError(
            f"{role} {card.machine.name} has {size_text(size)}, which is too small for one expert: that takes "
            f"{size_text(least)}{' with the driver and buffers' * card.machine.on_gpu}; {remedy}"
        )


def free_bytes(plan: Plan, card: Card) -> int:
    """Return what the plan's other roles have left of a card."""
    machine = card.machine
    taken = sum(other.device_bytes for other in plan.cards if other.machine.name == machine.name)
    if machine.name == plan.machine.name:
        taken += plan.device_bytes - plan.mapped_bytes
    free = machine.vram - machine.usual_reserve - taken
    return max(min(free, plan.spare_ram) if machine.shares_ram and plan.machine.on_gpu else free, 0)


def empty_peer(needs: Needs, machine: Machine, budget: int, tokens: int, library_bytes: int) -> PeerPlan:
    """Plan a peer's buffers for chunks of so many tokens, or with 0 for decode alone."""
    needs = needs.in_layout(machine.repacked)
    driver, buffers = overhead(needs, machine, is_started=False)
    buffers += needs.epilogue_bytes + needs.peer_work_bytes(tokens, machine.on_gpu)
    buffers += library_bytes if tokens and machine.on_gpu else 0
    exchange = sum(needs.exchange_bytes(tokens))
    return PeerPlan("peer", machine, budget, driver, buffers, exchange, prefills=tokens > 0)
