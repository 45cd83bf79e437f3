"""What a load has chosen: `llm.info`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..options import Filters, Sampling
from ..support.sizes import size_text

_PLACES = {"vram": "in VRAM", "peer": "on peers", "helpers": "on helpers", "ram": "in RAM", "file": "in the file"}
TIERS = tuple(_PLACES)  # the fastest first
_DRAFTERS = {"mtp": "the MTP head", "ngram": "n-grams"}


class Tier(NamedTuple):
    experts: int
    bytes: int  # as in the file


@dataclass(frozen=True)
class Info:
    device: str
    device_name: str
    context: int
    parallel: int
    sampling: Filters  # for requests that leave these out
    tiers: Mapping[str, Tier]  # each expert counts once, in the fastest tier that has it
    drafters: tuple[str, ...]

    def lines(self, flags: Sampling | None = None) -> dict[str, str]:
        """Describe the load for a terminal, by topic. A command's sampling `flags` replace the model's defaults."""
        sampling = self.sampling.overridden_by(flags) if flags else self.sampling
        total = sum(tier.experts for tier in self.tiers.values())
        tiers = [
            f"{tier.experts / total:.0%} {place} ({size_text(tier.bytes)})"
            for name, place in _PLACES.items()
            if (tier := self.tiers.get(name)) and tier.experts
        ]
        return {
            "device": self.device_name,
            "context": f"{self.context:,} tokens; up to {self.parallel} requests at once",
            "experts": ", ".join(tiers) or "none",
            "sampling": sampling.summary(),
            "drafts": " and ".join(_DRAFTERS[name] for name in self.drafters) or "none",
        }
