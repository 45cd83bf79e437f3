"""The cards that the options name, as a plan may count on them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ... import device as devices
from ...support.card_names import CardName, parse_card
from ...support.errors import ArgumentError, DeviceError
from ...support.sizes import GIB, MIB
from ..machine import Machine
from ..options import LoadOptions

_TIMED_BYTES, _TIMED_COPIES = 128 * MIB, 8  # more than any card's cache holds


class Offer(NamedTuple):
    machine: Machine
    size: int | None  # that the user allows
    speed: float = 1.0  # over the main card's


class Offers(NamedTuple):
    peer: Offer | None = None
    helpers: tuple[Offer, ...] = ()

    @classmethod
    def of(cls, options: LoadOptions, main: Machine) -> Offers:
        helpers = tuple(_offer("helper", parse_card("helpers", name), main) for name in options.helpers)
        if options.peer is None:
            return cls(None, helpers)
        peer = _offer("peer", parse_card("peer", options.peer), main)
        if main.present and peer.machine.kind != main.kind:
            raise ArgumentError(
                f"peer {peer.machine.name} is not of the same kind as {main.name}, so its results would differ; "
                "name it in helpers" + ", or let the CPU compute with cpu_share" * main.on_gpu
            )
        if main.present:
            devices.check_age(torch.device(peer.machine.name))  # a helper runs no kernel, and may be of any age
        return cls(peer._replace(speed=_relative_speed(peer.machine, main)), helpers)

    @property
    def all(self) -> tuple[Offer, ...]:
        return (self.peer, *self.helpers) if self.peer else self.helpers


def _offer(role: str, card: CardName, main: Machine) -> Offer:
    name = f"{main.kind}:{card.device}" if card.device.isdecimal() else card.device
    if not main.present and not name.startswith("cpu"):
        if card.size is None:
            raise ArgumentError(f"a plan for cards that are not here needs their sizes; write {name}@16GiB, say")
        return Offer(replace(Machine.imagined(name.partition(":")[0], card.size, None), name=name), card.size)
    if name.startswith("cpu:") and name != "cpu:0":
        raise DeviceError(f"{role} {card.device} is missing, since the model runs on the CPU; name a GPU, or 'cpu'")
    try:
        return Offer(Machine.of(devices.resolve(name)), card.size)
    except DeviceError as error:
        raise DeviceError(f"{role} {name} is missing: {error}") from error


def _relative_speed(card: Machine, main: Machine) -> float:
    """By the cards' memory, which needs no kernel of ours and so can be timed before the plan."""
    if not (main.present and main.on_gpu) or min(card.vram, main.vram) < 2 * GIB:
        return 1.0
    own, other = torch.device(card.name), torch.device(main.name)
    if devices.name_and_driver(own) == devices.name_and_driver(other):
        return 1.0
    return _copy_milliseconds(other) / _copy_milliseconds(own)


def _copy_milliseconds(device: torch.device) -> float:
    with devices.using(device):
        source, target = torch.empty(
            2, _TIMED_BYTES, dtype=torch.uint8, device=device
        ).random_()  # Arc compresses zeros
        moments = []
        for _ in range(_TIMED_COPIES):
            target.copy_(source)
            moments.append(devices.Moment(device))
        devices.synchronize(device)
        del source, target
        devices.release_cached(device)
    return min(map(devices.Moment.milliseconds_to, moments, moments[1:]))
