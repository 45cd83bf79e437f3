"""The queue in front of the model. Its methods belong to the event loop; the model works on a thread of its own."""

from __future__ import annotations

import asyncio
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .. import device as devices
from ..api import Model
from ..runtime.options import Sampling
from ..runtime.results import Chunk
from .exchange import Ask
from .metrics import Metrics
from .refusals import RefusalError, refusal_of

# Between two steps the event loop would take the interpreter from the model, while the device stands idle. So the
# model's thread wakes it during a step, once for each batch. Where steps are too long for that, a timer does.
_BATCH_SECONDS = 0.04
_TIMER_SECONDS = 0.06


class Job:
    """One request. The model's thread hands it chunks, and never waits for the client."""

    def __init__(self) -> None:
        self.cancel, self.accepted, self.ended = threading.Event(), asyncio.Event(), asyncio.Event()
        self.prompt_tokens, self.arrival, self.first_token = 0, time.monotonic(), 0.0
        self.refusal: RefusalError | None = None
        self.last: Chunk | None = None
        self._chunks, self._loop = deque[Chunk](), asyncio.get_running_loop()
        self._news, self._woken = asyncio.Event(), 0.0
        self._wants_news = self._wants_batch = False

    def run(self, chunks: Iterator[Chunk]) -> None:
        with devices.before_waits(self._offer_batch):
            for self.last in chunks:
                self.first_token = self.first_token or time.monotonic()
                self._chunks.append(self.last)
                if self._wants_news:
                    self._wake()

    def _offer_batch(self) -> None:
        if self._wants_batch and self._chunks and time.monotonic() - self._woken >= _BATCH_SECONDS:
            self._wake()

    def _wake(self) -> None:
        self._wants_news, self._wants_batch, self._woken = False, False, time.monotonic()
        self._loop.call_soon_threadsafe(self._news.set)

    def end(self) -> None:
        for event in (self.accepted, self.ended, self._news):
            event.set()

    def take(self) -> list[Chunk]:
        return [self._chunks.popleft() for _ in range(len(self._chunks))]

    async def wait(self, patience: float) -> None:
        """For the next batch of chunks, or the end."""
        if self.first_token:
            self._wants_batch = True
            await self._await_news(_TIMER_SECONDS)
        self._wants_news = True
        if not self._chunks:
            await self._await_news(patience)
        self._wants_news = self._wants_batch = False

    async def _await_news(self, seconds: float) -> None:
        if not self.ended.is_set():
            self._news.clear()
            timer = self._loop.call_later(seconds, self._news.set)
            await self._news.wait()
            timer.cancel()


class Jobs:
    """Requests are checked at once, and then have the model one at a time, in the order in which they came."""

    def __init__(self, llm: Model, defaults: Sampling, most_waiting: int, metrics: Metrics) -> None:
        self._llm, self._defaults, self._most_waiting, self._metrics = llm, defaults, most_waiting, metrics
        self._checker, self._worker = ThreadPoolExecutor(1, "checker"), ThreadPoolExecutor(1, "model")
        self._turn, self._open = asyncio.Lock(), dict[Job, asyncio.Task[None]]()
        self._running: Job | None = None
        self._is_closed = False

    @property
    def running(self) -> int:
        return int(self._running is not None)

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
        return len((await self._check(self._llm._requests.encode, ask, options)).ids)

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
            job.prompt_tokens, chunks = await self._check(self._llm._stream, ask, options)
            job.accepted.set()
            async with self._turn:
                self._running = job
                try:
                    await asyncio.wrap_future(self._worker.submit(job.run, chunks))
                finally:
                    self._running = None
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
        if job in self._open and job is not self._running:
            self._open[job].cancel()

    def refuse_all(self) -> None:
        self._is_closed = True
        for job in self._open:
            job.refusal = _closing()
            self.leave(job)

    def close(self) -> None:
        for job in self._open:
            job.cancel.set()
        for pool in (self._checker, self._worker):
            pool.shutdown(cancel_futures=True)


def _closing() -> RefusalError:
    return RefusalError(503, "the server is shutting down; try again once it is back")
