"""The server's requests on their way through the model. The event loop submits them to the engine's own thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import logging
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from ..api import Chunk, Completion, Listener, Model, Stats, joined
from ..options import Sampling
from ..support.threads import ThreadPool
from .exchange import Ask, Progress, Unset
from .metrics import Metrics
from .refusals import RefusalError, refusal_of

if TYPE_CHECKING:
    from ..api import Request

_log = logging.getLogger(__name__)

# Between two steps the event loop would take the interpreter from the model, while the device stands idle. So the
# model's thread wakes it during a step, once for each batch. Where steps are too long for that, a timer does.
_BATCH_SECONDS = 0.04
_TIMER_SECONDS = 0.06


class _Choice(Listener):
    """Hands one of a job's replies to it."""

    def __init__(self, job: Job, index: int) -> None:
        super().__init__()
        self._job, self._index, self._has_started, self._began = job, index, False, 0.0

    def on_start(self) -> None:
        self._job.swaps += self._has_started
        self._job.is_running = self._has_started = True
        self._began = time.monotonic()

    def on_prompt_progress(self, read: int, cached: int) -> None:
        if not self._index:
            self._job.on_progress(Progress(self._job.prompt_tokens, cached, read, time.monotonic() - self._began))

    def on_device_busy(self) -> None:
        self._job.on_device_busy()

    def on_chunk(self, chunk: Chunk) -> None:
        self._job.on_chunk(self._index, chunk)

    def on_error(self, error: Exception) -> None:
        self._job.on_error(error)


class Job:
    """One request with its choices. The `on_` methods run on the model's thread, which never waits for a client."""

    def __init__(self, ask: Ask, route: str) -> None:
        self.chunks = deque[tuple[int, Chunk]]()  # each with its choice's number
        self.route, self._open_choices, self.reply_tokens = route, len(ask.prompts) * ask.n, 0
        self.progress, self.has_progressed, self._reports_progress = Progress(), False, ask.reports_progress
        self.cancel, self.accepted, self.ended = threading.Event(), asyncio.Event(), asyncio.Event()
        self.prompt_tokens, self.arrival, self.first_token = 0, time.monotonic(), 0.0
        self.refusal: RefusalError | None = None
        self.last_chunks: list[Chunk] = []
        self._error: Exception | None = None
        self.swaps, self.is_abandoned = 0, False  # `cancel` cannot tell, since a failure sets it too
        self.outcome = concurrent.futures.Future[Exception | None]()  # the first error, if a choice had one
        self.is_running, self._loop = False, asyncio.get_running_loop()
        self._news, self._woken = asyncio.Event(), 0.0
        self._wants_news = self._wants_batch = False
        self.outcome.set_running_or_notify_cancel()  # so that only the model's thread ends it

    def on_progress(self, progress: Progress) -> None:
        self.progress, self.has_progressed = progress, self._reports_progress
        if self._wants_news and self._reports_progress:
            self._wake()

    def on_chunk(self, index: int, chunk: Chunk) -> None:
        self.reply_tokens += len(chunk.tokens)
        self.first_token = self.first_token or time.monotonic()
        self.chunks.append((index, chunk))
        if chunk.finish_reason:
            self.last_chunks.append(chunk)
            self._end_choice()
        if self._wants_news and self._open_choices:
            self._wake()

    def on_error(self, error: Exception) -> None:
        self._error = self._error or error
        self.cancel.set()  # its other choices would be made in vain
        self._end_choice()

    def _end_choice(self) -> None:
        self._open_choices -= 1
        if not self._open_choices:
            self.is_running = False
            self.outcome.set_result(self._error)

    def abandon(self) -> None:
        self.is_abandoned = True
        self.cancel.set()

    def take(self) -> list[tuple[int, Chunk]]:
        """Return the new chunks. No protocol has a word for the end of a choice that was cancelled."""
        taken = [self.chunks.popleft() for _ in range(len(self.chunks))]
        return [(index, chunk) for index, chunk in taken if chunk.finish_reason != "cancelled"]

    def completions(self) -> list[Completion]:
        """Join the chunks of a job that has ended well."""
        choices: list[list[Chunk]] = [[] for _ in self.last_chunks]
        for index, chunk in self.take():
            choices[index].append(chunk)
        return list(map(joined, choices))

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
        if not (self.chunks or self.has_progressed):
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
        self._checker, self._open = ThreadPool(1, "checker"), dict[Job, asyncio.Task[None]]()
        self._is_closed = False
        self.has_failed = False  # the latest request that ran has ended in a failure of the engine

    @property
    def open(self) -> list[Job]:
        return list(self._open)

    @property
    def running(self) -> int:
        return sum(job.is_running for job in self.open)

    @property
    def waiting(self) -> int:
        return len(self._open) - self.running

    def submit(self, ask: Ask, route: str) -> Job:
        if self._is_closed:
            raise _closing()
        job = Job(ask, route)
        options = self._options(ask, job.cancel)
        if len(self._open) >= self._llm.parallel + self._most_waiting:
            message = f"the queue is full, with {self._most_waiting} requests; try again, or raise --max-queue"
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self._open[job] = task = asyncio.create_task(self._serve(job, ask, options))
        task.add_done_callback(lambda _: self._finish(job))
        return job

    async def tokenize(self, ask: Ask) -> list[int]:
        encoding = self._checker.submit(self._tokenize, ask, self._options(ask, None))
        return await asyncio.wrap_future(encoding)

    async def detokenize(self, ids: list[int]) -> str:
        return await asyncio.wrap_future(self._checker.submit(self._llm.tokenizer.decode, ids))

    def _options(self, ask: Ask, cancel: threading.Event | None) -> Sampling:
        given = {name: value for name, value in ask.keywords.items() if value is not None}
        given |= {name: None for name, value in given.items() if value is Unset.UNSET}
        variables = given.get("chat_template_kwargs", {})
        if isinstance(prompt := ask.prompts[0], list) and prompt and isinstance(prompt[0], dict):
            variables = {**self._defaults.chat_template_kwargs, **variables}
            given["parse_special"] = False
        if ask.ignores_end:
            given["logit_bias"] = given.get("logit_bias", {}) | dict.fromkeys(self._llm.tokenizer.end_tokens, -100)
        given["chat_template_kwargs"] = variables
        return dataclasses.replace(self._defaults, **given, cancel=cancel)

    def _reply_start(self, ask: Ask) -> str:
        return self._llm.template.reply_start(*ask.reply_start) if ask.reply_start else ""

    def _tokenize(self, ask: Ask, options: Sampling) -> list[int]:
        return self._llm.tokenize(ask.prompts[0], options, self._reply_start(ask))

    def _make_requests(self, ask: Ask, options: Sampling) -> list[Request]:
        make, start = self._llm.make_choices, self._reply_start(ask)
        return [request for prompt in ask.prompts for request in make(prompt, options, start, ask.n)]

    async def _serve(self, job: Job, ask: Ask, options: Sampling) -> None:
        try:
            requests = await asyncio.wrap_future(self._checker.submit(self._make_requests, ask, options))
            job.prompt_tokens = len(requests[0].ids)
            job.accepted.set()
            for index, request in enumerate(requests):
                self._llm.submit(request, _Choice(job, index))
            if failure := await asyncio.wrap_future(job.outcome):
                raise failure
            self.has_failed &= job.is_abandoned
        except Exception as error:
            job.refusal = refusal_of(error, job.accepted.is_set())
            self.has_failed |= job.accepted.is_set() and job.refusal.status == 500

    def _finish(self, job: Job) -> None:
        del self._open[job]
        was_refused = job.refusal and not job.accepted.is_set()  # that has a line of its own in the log
        job.end()
        self._metrics.swaps.inc(job.swaps)
        reasons = [last.finish_reason for last in job.last_chunks]
        stats = [last.stats for last in job.last_chunks if last.stats]
        outcome = "error" if job.refusal else (reasons[-1] if reasons else None) or "cancelled"
        self._metrics.note_reply(outcome, stats, job.arrival, job.first_token)
        if not was_refused:
            _log.info("[%s] %s: %s", outcome, job.route, _summary(job, stats))

    def leave(self, job: Job) -> None:
        """Its place in the queue is free at once, and the model after its chunk or step."""
        job.abandon()
        if job in self._open and not job.is_running:
            self._open[job].cancel()

    def refuse_all(self) -> None:
        self._is_closed = True
        for job in self._open:
            job.refusal = _closing()
            self.leave(job)

    def close(self) -> None:
        for job in self._open:
            job.abandon()
        self._checker.shutdown(cancel_futures=True)


def _summary(job: Job, choices: list[Stats]) -> str:
    """Describe a finished request in one line. Several choices' tokens are summed, and their speeds averaged."""
    times = f"{time.monotonic() - job.arrival:.2f} s"
    if job.reply_tokens:
        times += f", first token after {job.first_token - job.arrival:.2f} s"
    if not choices:  # it has failed, or its client has left
        return f"prompt: {job.prompt_tokens} tokens; reply: {job.reply_tokens} tokens; {times}"
    sums = {name: sum(getattr(stats, name) for stats in choices) for name in vars(choices[0])}
    sums |= {name: sums[name] / len(choices) for name in ("prompt_tok_s", "decode_tok_s")}
    return f"{Stats(**sums).summary()}; {f'{len(choices)} choices; ' * (len(choices) > 1)}{times}"


def _closing() -> RefusalError:
    return RefusalError(503, "the server is shutting down; try again once it is back")
