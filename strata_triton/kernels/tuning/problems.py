"""What is tuned, and what comes of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...support.settings import PATHS
from ..matrices import DECODE_ROWS, Matrices
from ..tiles import FEW_TOKENS, MANY_TOKENS, SOME_TOKENS, Tile

MATVEC = "matvec"  # the one path of decode steps
DENSE_PATHS = ("xmx", "onemkl")
TOLERANCE = 2e-3  # for one matmul; the whole layer is held to 3e-3


class Bucket(NamedTuple):
    """A range of loads. The load is a whole chunk's routes divided by the number of experts."""

    name: str
    limit: float
    typical: float  # the load that is timed
    paths: tuple[str, ...] = PATHS[::-1]


DECODE_STEPS = Bucket("window", 0, 0, (MATVEC,))  # decode steps; tuning files store this name
PROMPTS = (
    Bucket("0-3", 3, 1.5),
    Bucket("3-12", 12, 10),
    Bucket("12-24", 24, 18),
    Bucket("24-48", 48, 36),
    Bucket("48-96", 96, 80),
    Bucket("96-192", 192, 144),
    Bucket("192+", math.inf, 288),
)
BUCKETS = (DECODE_STEPS, *PROMPTS)


def bucket_of(load: float | None) -> Bucket:
    """Return the bucket of a load. None stands for a decode step."""
    return DECODE_STEPS if load is None else next(bucket for bucket in PROMPTS if load <= bucket.limit)


def telling_lengths(longest: int, experts: int, top_k: int) -> list[int]:
    """List chunk lengths, longest first, that take every choice: a decode step, and both ends of each bucket."""
    edges = [
        DECODE_ROWS,
        FEW_TOKENS,
        SOME_TOKENS,
        MANY_TOKENS,
        *(int(bucket.limit) * experts // top_k for bucket in PROMPTS[:-1]),
    ]
    return sorted({1, longest} | {min(max(edge + step, 1), longest) for edge in edges for step in (0, 1)}, reverse=True)


class Product(NamedTuple):
    """The types and shape of one matmul of the expert layer."""

    types: tuple[str, ...]  # gate's and up's, or down's
    rows: int
    columns: int

    @classmethod
    def of(cls, parts: Sequence[Matrices]) -> Product:
        return cls(tuple(part.kind.name for part in parts), parts[0].rows, parts[0].columns)

    @property
    def gated(self) -> bool:
        return len(self.types) == 2

    @property
    def role(self) -> str:
        return "gate/up" if self.gated else "down"

    def __str__(self) -> str:
        return f"{self.role} {'/'.join(dict.fromkeys(self.types))} {self.rows}x{self.columns}"


class Problem(NamedTuple):
    product: Product
    bucket: Bucket


class Choice(NamedTuple):
    path: str
    tile: Tile
    splits: int = 1  # of a dense layer's columns


class Measurement(NamedTuple):
    tile: Tile
    microseconds: float
    error: float  # relative, against float64


Outcome = dict[str, Measurement]  # each path's best candidate; a path with none that worked is absent


def fastest(outcome: Outcome) -> str:
    return min(outcome, key=lambda path: outcome[path].microseconds)
