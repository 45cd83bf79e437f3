"""The further cards and workers that the options name, with the memory and the speed that a plan may count on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import torch

from ... import device as devices
from ...models.base import CausalLM
from ...options import LoadOptions
from ...support.card_names import CardName, parse_card
from ...support.errors import ArgumentError, DeviceError
from .machine import Machine
from .speeds import ASSUMED, Network, Speeds, disk_rate

_LOOPBACK = Network(120e-6, 2e9)  # gloo's on a Xeon, for a card whose worker has not been started


class Card(NamedTuple):
    """One further card, or a worker. A helper has only the first two."""

    machine: Machine
    size: int | None  # the most bytes that the user allows there
    speeds: Speeds = Speeds()
    network: Network = _LOOPBACK
    is_remote: bool = False  # it is a worker that the user has started, and `machine.name` is its address
    ram: int = 0  # bytes of such a worker's RAM, for the experts that its card has no room for
    may_be_direct: bool = False


Offers = Mapping[int, Card]  # what workers have measured themselves, by their number among the peers
NO_OFFERS: Offers = MappingProxyType({})


class Cards(NamedTuple):
    """The further cards, by their role."""

    peers: tuple[Card, ...] = ()  # they compute their own experts
    helpers: tuple[Card, ...] = ()  # they only lend memory
    speeds: Speeds | None = None  # the main card's, unless the peers are used whatever they cost
    disk: float = ASSUMED["disk"]


def stands_in(name: str, main: str) -> bool:
    """Return whether a peer is the main device again. It then stands in for a second card, and gains nothing."""
    return name == main


def find_cards(model: CausalLM, options: LoadOptions, main: Machine, offers: Offers = NO_OFFERS) -> Cards:
    """Look up the cards that the options name, and raise if one is missing. A peer without an offer is timed here."""
    helpers = tuple(_find_card("helper", parse_card("helpers", name), main) for name in options.helpers)
    peers = []
    for number, name in enumerate(options.peer_names):
        if number in offers:
            card = offers[number]
        elif isinstance(name, CardName):
            card = _find_card("peer", name, main)
            card = card if stands_in(card.machine.name, main.name) else card._replace(speeds=Speeds.of(card.machine))
        else:  # the model has no experts
            continue
        if options.direct_copies and main.present and not card.is_remote:
            ends = torch.device(main.name), torch.device(card.machine.name)
            card = card._replace(may_be_direct=devices.may_share_directly(*ends))
        peers.append(card)
    if not model.moe_layers or all(stands_in(card.machine.name, main.name) for card in peers):
        return Cards(tuple(peers), helpers)
    disk = disk_rate(model.file.shards) if model.file.is_downloaded else None
    return Cards(tuple(peers), helpers, Speeds.of(main), disk or ASSUMED["disk"])


def _full_name(card: CardName, kind: str) -> str:
    return f"{kind}:{card.device}" if card.device.isdecimal() else card.device


def find_device(role: str, card: CardName, kind: str) -> torch.device:
    """Return the device that a name means beside a main card of this kind. That opens nothing on it."""
    name = _full_name(card, kind)
    if name.startswith("cpu:") and name != "cpu:0":
        raise DeviceError(f"{role} {card.device} is missing, since the model runs on the CPU; name a GPU, or 'cpu'")
    try:
        device = devices.resolve(name)
    except DeviceError as error:
        raise DeviceError(f"{role} {name} is missing: {error}") from error
    if role == "peer":  # a helper runs no kernel, and may be of any age
        devices.check_age(device)
    return device


def _find_card(role: str, card: CardName, main: Machine) -> Card:
    name = _full_name(card, main.kind)
    if main.present or name.startswith("cpu"):
        return Card(Machine.of(find_device(role, card, main.kind)), card.size)
    if card.size is None:
        raise ArgumentError(f"a plan for cards that are not here needs their sizes; write {name}@16GiB, say")
    return Card(replace(Machine.imagined(name.partition(":")[0], card.size, None), name=name), card.size)
