"""Whether the model can still answer."""

from __future__ import annotations

import asyncio
import contextlib

from ..api import Model
from ..support.errors import StrataError
from .exchange import Ask
from .jobs import Job, Jobs
from .refusals import RefusalError

_PROBE = Ask([[0]], {"max_tokens": 2}, streams=False, ignores_end=True)  # a prefill and a decode step
_PROBE_SECONDS = 10


class Health:
    """After a failure, a tiny request shows whether that was one request's or the engine's."""

    def __init__(self, llm: Model, jobs: Jobs) -> None:
        self._llm, self._jobs = llm, jobs
        self._probe: Job | None = None

    async def check(self) -> None:
        """Raise a refusal that names no file, since this route needs no key."""
        try:
            self._llm.check_files()
        except StrataError:
            raise RefusalError(503, "the model is closed, or its file has changed; restart the server") from None
        if self._jobs.has_failed:
            if self._probe is None or self._probe.ended.is_set():
                self._probe = self._jobs.submit(_PROBE, "/health")
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._probe.ended.wait(), _PROBE_SECONDS)
        if self._jobs.has_failed:
            raise RefusalError(503, "the model fails to answer; the server's log has the cause")
