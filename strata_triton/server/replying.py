"""The response to a queued request. It watches for the client's leaving all the while."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .exchange import Ask, Progress, Writer
from .jobs import Job, Jobs

KEEP_ALIVE_SECONDS = 2.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]


class Reply(Response):
    def __init__(self, jobs: Jobs, ask: Ask, writer: Writer, progress: Callable[[Progress], str] | None = None) -> None:
        """`progress` writes the event for a request that reports it."""
        super().__init__()
        self._jobs, self._ask, self._writer, self._progress = jobs, ask, writer, progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._jobs.submit(self._ask, scope["path"])
        watcher = asyncio.create_task(self._watch(job, receive))
        try:
            await (job.accepted if self._ask.streams else job.ended).wait()
            if job.refusal:
                await job.refusal.response(scope)(scope, receive, send)
            elif job.is_abandoned:
                await Response(status_code=499)(scope, receive, send)
            elif self._ask.streams:
                await self._stream(job, send)
            else:
                await JSONResponse(self._writer.whole(job.completions()))(scope, receive, send)
        finally:
            watcher.cancel()
            self._jobs.leave(job)

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._jobs.leave(job)

    async def _stream(self, job: Job, send: Send) -> None:
        writer, has_ended, written = self._writer, False, time.monotonic()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = list(writer.opening(job.prompt_tokens))
        while not has_ended:
            has_ended = job.ended.is_set()
            if self._progress and job.has_progressed:
                job.has_progressed = False
                events.append(self._progress(job.progress))
            events += [event for news in job.take() if not job.is_abandoned for event in writer.events(*news)]
            if has_ended and job.refusal:
                events.append(writer.failure(job.refusal))
            # Also while tokens come, since text is held back while it may be a call.
            if events or has_ended or time.monotonic() - written >= KEEP_ALIVE_SECONDS:
                body = "".join(events) or ("" if has_ended else writer.keep_alive())
                await send({"type": "http.response.body", "body": body.encode(), "more_body": not has_ended})
                events, written = [], time.monotonic()
            await job.wait(written + KEEP_ALIVE_SECONDS - time.monotonic())
