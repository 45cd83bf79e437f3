"""What /metrics shows."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..api import Stats

_PREFIX = "strata_triton"
_COUNTED = {
    "prompt_tokens": "Tokens of prompts, the cached ones included.",
    "cached_tokens": "Tokens of prompts that an earlier request had read.",
    "completion_tokens": "Tokens of replies.",
    "expert_hits": "Routes whose expert was on a card.",
    "expert_misses": "Routes whose expert was not.",
    "drafted": "Drafted tokens.",
    "accepted": "Drafted tokens that were accepted.",
}
_SECONDS = (0.025, 0.1, 0.25, 1, 2.5, 10, 25, 100, 250)
_SPEEDS = (5, 10, 20, 35, 50, 75, 100, 150, 200, 300, 500)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            name: Counter(f"{_PREFIX}_{name}", text, registry=registry) for name, text in _COUNTED.items()
        }
        self._requests = Counter(
            f"{_PREFIX}_requests", "Queued requests, by their end.", ["outcome"], registry=registry
        )
        self._refusals = Counter(f"{_PREFIX}_refusals", "Error responses, by status.", ["status"], registry=registry)
        self.swaps = Counter(f"{_PREFIX}_swaps", "Replies that went on after they made way.", registry=registry)
        self.running = Gauge(f"{_PREFIX}_requests_running", "Requests that the model has begun.", registry=registry)
        self.waiting = Gauge(f"{_PREFIX}_requests_waiting", "Requests in the queue.", registry=registry)
        self._wait = Histogram(f"{_PREFIX}_first_token_seconds", "From arrival.", buckets=_SECONDS, registry=registry)
        self._speed = Histogram(f"{_PREFIX}_decode_tokens_per_second", "By reply.", buckets=_SPEEDS, registry=registry)

    def note_refusal(self, status: int) -> None:
        self._refusals.labels(status).inc()

    def note_reply(self, outcome: str, choices: list[Stats], arrival: float, first_token: float) -> None:
        self._requests.labels(outcome).inc()
        if any(stats.completion_tokens for stats in choices):
            self._wait.observe(first_token - arrival)
        for stats in choices:
            for name, counter in self._counters.items():
                counter.inc(getattr(stats, name))
            if stats.decode_tok_s:
                self._speed.observe(stats.decode_tok_s)
