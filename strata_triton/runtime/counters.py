"""The counts behind a request's statistics."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Counters:
    """An engine has one, which its parts add to. A request gets the difference over the time that it ran."""

    routes: int = 0  # each is one token's use of one expert
    expert_misses: int = 0  # routes whose expert was on no card
    file_bytes: int = 0
    drafted: int = 0
    accepted: int = 0
    helper_bytes: int = 0
    peer_rows: int = 0

    @property
    def expert_hits(self) -> int:
        return self.routes - self.expert_misses

    def __add__(self, other: Counters) -> Counters:
        return Counters(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __sub__(self, other: Counters) -> Counters:
        return Counters(**{name: count - getattr(other, name) for name, count in vars(self).items()})

    def clear(self) -> None:
        vars(self).update(vars(Counters()))
