"""The three ways to multiply a prompt's experts, and the user's say in the choice."""

from __future__ import annotations

from typing import NamedTuple

from ..options import LoadOptions, options_of

STAGING_BYTES = 128 << 20
SCORE_BYTES = 128 << 20  # of the indexer, which takes as many tokens at a time as fit
_STAGED_EXPERTS = 16
_OPTIONS = options_of(LoadOptions)


class PathRules(NamedTuple):
    path: str = "auto"  # or one of settings.PATHS
    gate_up_max: int | None = None  # tokens per expert above which staged gate and up go to the library
    decode_too: bool = False  # whether `path` also replaces the mat-vec

    @classmethod
    def given(cls, path: str | None = None, gate_up_max: int | None = None, decode_too: bool = False) -> PathRules:
        """A keyword that is None leaves it to the environment."""
        path = path or _OPTIONS["prompt_path"].value_if_unset()
        if gate_up_max is None:
            gate_up_max = _OPTIONS["gate_up_max"].value_if_unset()
        return cls(path, gate_up_max, decode_too)


def staged_experts(expert_bytes: int) -> int:
    """Return how many experts the staging buffer holds. It passes STAGING_BYTES only if a single expert does."""
    return max(min(STAGING_BYTES // expert_bytes, _STAGED_EXPERTS), 1)


def route_bytes(width: int, expert_width: int) -> int:
    """The most that one route adds to any buffer: float32 rows, in a library's batch that is a quarter padding."""
    return 4 * max(width, 2 * expert_width) * 4 // 3
