"""Estimate what a token and a chunk take if peers have certain parts of the experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .cards import Card
from .estimate import (
    BUS_EFFICIENCY,
    CORE_SHARE_BYTES,
    DISK_EFFICIENCY,
    GPU_BLOCK_SECONDS,
    RAM_EFFICIENCY,
    SHARED_BLOCK_SECONDS,
    SKEW,
    VRAM_EFFICIENCY,
)
from .plan import Plan
from .speeds import ASSUMED, Speeds

# Both hosts' work in a layer: through a mailbox, and with messages besides their round trip.
_MAILBOX_SECONDS, _MESSAGE_SECONDS = 50e-6, 400e-6
_TOKENS_PER_CHUNK = 256  # of a reply, when decode is weighed against prefill


class Candidate(NamedTuple):
    """A peer, with the parts of all the experts' bytes that its card holds, and that it can hold at all."""

    card: Card
    in_vram: float
    room: float
    sums: bool


Parts = Sequence[float]  # of all the experts' bytes, one for each candidate


def _read_rate(speeds: Speeds) -> float:
    """Return the bytes of experts that a device computes in a second of decode."""
    if speeds.cores:
        return min(RAM_EFFICIENCY * speeds.memory, CORE_SHARE_BYTES * speeds.cores)
    return VRAM_EFFICIENCY * speeds.memory


def _missed(held: float, own: float) -> float:
    """Return the part of all routes that go to a device's `own` experts, but not to the hottest, which it holds."""
    return own * (1 - math.pow(held / own, SKEW)) if own > held else 0.0


@dataclass(frozen=True)
class Costs:
    """The main card and its peers work at once, so a layer takes as long as the slowest of them."""

    plan: Plan
    speeds: Speeds
    disk: float
    in_vram: float  # the part of the experts that the main card can hold
    in_ram: float  # and that its RAM and helpers can hold besides
    peers: Sequence[Candidate]

    def _traffic(self, part: float) -> float:
        """Return the chance that a token needs a peer in one layer."""
        return 1 - math.pow(max(1 - part, 0), self.plan.needs.config.top_k)

    @property
    def _routed_bytes(self) -> int:
        needs = self.plan.needs
        return needs.config.top_k * sum(needs.shapes[layer].raw_bytes for layer in needs.visits)

    def peer_token(self, peer: Candidate, part: float) -> float:
        needs, (round_trip, rate), speeds = self.plan.needs, peer.card.network, peer.card.speeds
        messages = _MESSAGE_SECONDS + round_trip + 2 * 4 * needs.config.width / rate
        layer = self._traffic(part) * (messages if peer.sums else _MAILBOX_SECONDS)
        each_byte = part / _read_rate(speeds) + _missed(peer.in_vram, part) / (BUS_EFFICIENCY * speeds.bus)
        return len(needs.visits) * layer + self._routed_bytes * each_byte

    def token(self, parts: Parts) -> float:
        """Return the seconds of a decode step for one token."""
        needs, own, rate = self.plan.needs, max(1 - sum(parts), 0), _read_rate(self.speeds)
        size, bus = self._routed_bytes * _missed(self.in_vram, own), BUS_EFFICIENCY * self.speeds.bus
        shared = len(needs.visits) * SHARED_BLOCK_SECONDS + size / (bus + CORE_SHARE_BYTES * ASSUMED["cores"])
        main = min(size / bus, shared if self.plan.may_use_cpu else math.inf) + self._routed_bytes * own / rate
        main += self._routed_bytes * _missed(self.in_vram + self.in_ram, own) / (DISK_EFFICIENCY * self.disk)
        # A layer takes as long as the slowest of those that it needs, and it always needs the main card.
        chances = [(peer, part, self._traffic(part)) for peer, part in zip(self.peers, parts, strict=True) if part]
        times = [(self.peer_token(peer, part) / chance, chance) for peer, part, chance in chances]
        experts = 0.0
        for seconds, chance in sorted([(main, 1.0), *times]):
            experts += chance * (seconds - experts)
        blocks = len(needs.visits) * (GPU_BLOCK_SECONDS + any(parts) * SHARED_BLOCK_SECONDS)
        return blocks + needs.dense_bytes / rate + experts

    @property
    def _chunk(self) -> tuple[int, int]:
        """The weights that a chunk's experts multiply, and the bytes of all those experts."""
        needs, config = self.plan.needs, self.plan.needs.config
        weights = self.plan.prefill * len(needs.visits) * config.top_k * 3 * config.width * config.expert_width
        return weights, self._routed_bytes // config.top_k * config.experts

    def peer_chunk(self, peer: Candidate, part: float) -> float:
        needs, speeds, (weights, size) = self.plan.needs, peer.card.speeds, self._chunk
        out, back = needs.exchange_bytes(self.plan.prefill * len(needs.visits), peer.sums)
        if peer.sums:
            crossing = self._traffic(part) * (out + back) / peer.card.network.rate
        else:  # over both cards' buses
            crossing = (out * bool(part) + back * part) * (1 / speeds.bus + 1 / self.speeds.bus)
        return crossing + max(part * weights / speeds.matmul, max(part - peer.in_vram, 0) * size / speeds.bus)

    def chunk(self, parts: Parts, left_out: float = 0.0) -> float:
        """Return the seconds of a prefill chunk. A part that is `left_out` is in no tier of the main side's."""
        (weights, size), own = self._chunk, max(1 - sum(parts), 0)
        computing = (1 + own) * weights / self.speeds.matmul  # its other work takes about as long as all the experts
        from_disk = max(own - self.in_vram - self.in_ram, left_out)
        moving = size * (max(own - self.in_vram, 0) / self.speeds.bus + from_disk / self.disk)
        return max(computing, moving, *map(self.peer_chunk, self.peers, parts))

    def turn(self, parts: Parts, may_prefill: bool) -> float:
        """Return the seconds of a chunk and a reply. The peers stay out of the chunk if that is faster."""
        without = self.chunk([0.0] * len(parts), left_out=sum(parts))
        return _TOKENS_PER_CHUNK * self.token(parts) + min(without, self.chunk(parts) if may_prefill else without)
