"""The further cards that the options name, with the memory and the speed that a plan may count on."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ... import device as devices
from ...options import LoadOptions
from ...support.card_names import CardName, parse_card
from ...support.errors import ArgumentError, DeviceError
from ...support.sizes import GIB
from .machine import Machine


class Card(NamedTuple):
    """One further card."""

    machine: Machine
    size: int | None  # the most bytes that the user allows there
    speed: float = 1.0  # over the main card's


class Cards(NamedTuple):
    """The further cards, by their role."""

    peer: Card | None = None  # it computes its own experts
    helpers: tuple[Card, ...] = ()  # they only lend memory

    @property
    def all(self) -> tuple[Card, ...]:
        return (self.peer, *self.helpers) if self.peer else self.helpers


def find_cards(options: LoadOptions, main: Machine) -> Cards:
    """Look up the cards that the options name, and raise if one is missing or cannot be a peer."""
    helpers = tuple(_find_card("helper", parse_card("helpers", name), main) for name in options.helpers)
    if options.peer is None:
        return Cards(None, helpers)
    peer = _find_card("peer", parse_card("peer", options.peer), main)
    if main.present and peer.machine.kind != main.kind:
        raise ArgumentError(
            f"peer {peer.machine.name} is not of the same kind as {main.name}, so its results would differ; "
            "name it in helpers" + (", or let the CPU compute with cpu_share" if main.on_gpu else "")
        )
    if main.present:
        devices.check_age(torch.device(peer.machine.name))  # a helper runs no kernel, and may be of any age
    return Cards(peer._replace(speed=_relative_speed(peer.machine, main)), helpers)


def _find_card(role: str, card: CardName, main: Machine) -> Card:
    name = f"{main.kind}:{card.device}" if card.device.isdecimal() else card.device
    if not main.present and not name.startswith("cpu"):
        if card.size is None:
            raise ArgumentError(f"a plan for cards that are not here needs their sizes; write {name}@16GiB, say")
        return Card(replace(Machine.imagined(name.partition(":")[0], card.size, None), name=name), card.size)
    if name.startswith("cpu:") and name != "cpu:0":
        raise DeviceError(f"{role} {card.device} is missing, since the model runs on the CPU; name a GPU, or 'cpu'")
    try:
        return Card(Machine.of(devices.resolve(name)), card.size)
    except DeviceError as error:
        raise DeviceError(f"{role} {name} is missing: {error}") from error


def _relative_speed(card: Machine, main: Machine) -> float:
    """Compare the cards by a copy in their memory, which needs no kernel of ours and so can run before the plan."""
    if not (main.present and main.on_gpu) or min(card.vram, main.vram) < 2 * GIB:
        return 1.0
    device, main_device = torch.device(card.name), torch.device(main.name)
    if devices.name_and_driver(device) == devices.name_and_driver(main_device):
        return 1.0
    return devices.vram_rate(device) / devices.vram_rate(main_device)
