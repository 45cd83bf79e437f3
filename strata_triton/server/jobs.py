"""The server's requests on their way through the model. The event loop submits them to the engine's own thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..api import Chunk, Listener, Model
from ..options import Sampling
from .exchange import Ask
from .metrics import Metrics
from .refusals import RefusalError, refusal_of

# Between two steps the event loop would take the interpreter from the model, while the device stands idle. So the
# model's thread wakes it during a step, once for each batch. Where steps are too long for that, a timer does.
_BATCH_SECONDS = 0.04
_TIMER_SECONDS = 0.06


class Job(Listener):
    """One request. The `on_` methods run on the model's thread, which never waits for the client."""

    def __init__(self) -> None:
        super().__init__()
        self.cancel, self.accepted, self.ended = threading.Event(), asyncio.Event(), asyncio.Event()
        self.prompt_tokens, self.arrival, self.first_token = 0, time.monotonic(), 0.0
        self.refusal: RefusalError | None = None
        self.last: Chunk | None = None
        self.outcome = concurrent.futures.Future[Exception | None]()  # the reply's error, if it had one
        self.is_running, self._loop = False, asyncio.get_running_loop()
        self._news, self._woken = asyncio.Event(), 0.0
        self._wants_news = self._wants_batch = False
        self.outcome.set_running_or_notify_cancel()  # so that only the model's thread ends it

    def on_start(self) -> None:
        self.is_running = True

    def on_chunk(self, chunk: Chunk) -> None:
        self.last, self.first_token = chunk, self.first_token or time.monotonic()
        super().on_chunk(chunk)
        if chunk.finish_reason:
            self._leave_engine(None)
        elif self._wants_news:
            self._wake()

    def on_error(self, error: Exception) -> None:
        self._leave_engine(error)

    def _leave_engine(self, error: Exception | None) -> None:
        self.is_running = False
        self.outcome.set_result(error)

    def on_device_busy(self) -> None:
        if self._wants_batch and self.chunks and time.monotonic() - self._woken >= _BATCH_SECONDS:
            self._wake()

    def _wake(self) -> None:
        self._wants_news, self._wants_batch, self._woken = False, False, time.monotonic()
        with contextlib.suppress(RuntimeError):  # the loop has closed, and the server is stopping
            self._loop.call_soon_threadsafe(self._news.set)

    def end(self) -> None:
        for event in (self.accepted, self.ended, self._news):
            event.set()

    async def wait(self, patience: float) -> None:
        """Wait for the next batch of chunks, or the end."""
        if self.first_token:
            self._wants_batch = True
            await self._await_news(_TIMER_SECONDS)
        self._wants_news = True
        if not self.chunks:
            await self._await_news(patience)
        self._wants_news = self._wants_batch = False

    async def _await_news(self, seconds: float) -> None:
        if not self.ended.is_set():
            self._news.clear()
            timer = self._loop.call_later(seconds, self._news.set)
            await self._news.wait()
            timer.cancel()


class Jobs:
    """Requests are checked at once, and submitted in the order in which they came. This also limits their number."""

    def __init__(self, llm: Model, defaults: Sampling, most_waiting: int, metrics: Metrics) -> None:
        self._llm, self._defaults, self._most_waiting, self._metrics = llm, defaults, most_waiting, metrics
        self._checker, self._open = ThreadPoolExecutor(1, "checker"), dict[Job, asyncio.Task[None]]()
        self._is_closed = False

    @property
    def running(self) -> int:
        return sum(job.is_running for job in list(self._open))

    @property
    def waiting(self) -> int:
        return len(self._open) - self.running

    def submit(self, ask: Ask) -> Job:
        if self._is_closed:
            raise _closing()
        job = Job()
        options = self._options(ask, job.cancel)
        if len(self._open) > self._most_waiting:
            message = f"the queue is full, with {self._most_waiting} requests; try again, or raise --max-queue"
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self._open[job] = task = asyncio.create_task(self._serve(job, ask, options))
        task.add_done_callback(lambda _: self._finish(job))
        return job

    async def count_tokens(self, ask: Ask) -> int:
        options = self._options(ask, None)
        return int(await self._check(self._llm.count_tokens, ask, options))

    def _options(self, ask: Ask, cancel: threading.Event | None) -> Sampling:
        given = {name: value for name, value in ask.keywords.items() if value is not None}
        if isinstance(ask.prompt, list) and ask.prompt and isinstance(ask.prompt[0], dict):
            variables = {**self._defaults.chat_template_kwargs, **given["chat_template_kwargs"]}
            given |= {"chat_template_kwargs": variables, "parse_special": False}
        return dataclasses.replace(self._defaults, **given, cancel=cancel)

    def _check(self, work: Callable[..., Any], ask: Ask, options: Sampling) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._checker.submit(work, ask.prompt, options, ask.reply_start))

    async def _serve(self, job: Job, ask: Ask, options: Sampling) -> None:
        try:
            request = await self._check(self._llm.make_request, ask, options)
            job.prompt_tokens = len(request.ids)
            job.accepted.set()
            self._llm.submit(request, job)
            if failure := await asyncio.wrap_future(job.outcome):
                raise failure
        except Exception as error:
            job.refusal = refusal_of(error, job.accepted.is_set())

    def _finish(self, job: Job) -> None:
        del self._open[job]
        job.end()
        reason, stats = (job.last.finish_reason, job.last.stats) if job.last else (None, None)
        self._metrics.note_reply("error" if job.refusal else reason or "cancelled", stats, job.arrival, job.first_token)

    def leave(self, job: Job) -> None:
        """Its place in the queue is free at once, and the model after its chunk or step."""
        job.cancel.set()
        if job in self._open and not job.is_running:
            self._open[job].cancel()

    def refuse_all(self) -> None:
        self._is_closed = True
        for job in self._open:
            job.refusal = _closing()
            self.leave(job)

    def close(self) -> None:
        for job in self._open:
            job.cancel.set()
        self._checker.shutdown(cancel_futures=True)


def _closing() -> RefusalError:
    return RefusalError(503, "the server is shutting down; try again once it is back")
