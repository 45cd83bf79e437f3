"""The data behind the page's monitor. It holds nobody's text."""

from __future__ import annotations

import base64
import time
from typing import TYPE_CHECKING, Any

import numpy as np
from fastapi.responses import JSONResponse

from ..api import TIERS, Model
from ..options import Sampling
from .jobs import Job, Jobs

if TYPE_CHECKING:
    from ..api import Activity

_MOST_LISTED = 32  # requests
_EVEN_HEAT = 32  # the byte of an expert that takes an even share of its layer's routes; it grows with the square root


class Monitor:
    def __init__(self, llm: Model, jobs: Jobs, defaults: Sampling) -> None:
        self._jobs, self._look = jobs, llm.watch()
        self._load = llm.info.lines(defaults)

    async def show(self) -> JSONResponse:
        activity, now = self._look(), time.monotonic()
        counters, jobs = activity.counters, sorted(self._jobs.open, key=lambda job: not job.is_running)
        return JSONResponse(
            {
                "time": now,
                "load": self._load,
                "totals": vars(activity.throughput) | vars(counters) | {"expert_hits": counters.expert_hits},
                "running": self._jobs.running,
                "waiting": self._jobs.waiting,
                "requests": [_row(job, now) for job in jobs[:_MOST_LISTED]],
                "kv": {"tokens": activity.kv_tokens, "bytes": activity.kv_bytes, "limit": activity.kv_limit},
                "experts": _map(activity),
            },
            headers={"Cache-Control": "no-store"},
        )


def _row(job: Job, now: float) -> dict[str, Any]:
    state = "waiting" if not job.is_running else "replying" if job.first_token else "reading"
    tokens = {"prompt_tokens": job.prompt_tokens, "read_tokens": job.progress.read, "reply_tokens": job.reply_tokens}
    return {"route": job.route, "state": state, **tokens, "seconds": now - job.arrival}


def _map(activity: Activity) -> dict[str, Any]:
    """Give each expert a byte for its tier and one for its heat: as JSON numbers they would hold up a decode step."""
    layers, experts = activity.tiers.shape
    shares = activity.uses / np.maximum(activity.uses.sum(1, keepdims=True), 1e-9)
    heats = np.minimum(np.ceil(_EVEN_HEAT * np.sqrt(shares * experts)), 255).astype(np.uint8)
    encoded = {
        name: base64.b64encode(cells.tobytes()).decode()
        for name, cells in [("tiers", activity.tiers), ("heats", heats)]
    }
    return {"layers": layers, "experts": experts, "tier_names": TIERS, "even_heat": _EVEN_HEAT, **encoded}
