"""`load`, and the model that it returns. The command line and the server use the runtime through this module alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .options import LoadOptions, Sampling, options_of, parse, refuse_unknown
from .runtime.info import TIERS
from .runtime.results import Chunk, Completion, Listener, Logprobs, LoopListener, Stats, joined
from .support.errors import ArgumentError

if TYPE_CHECKING:
    import socket

    import torch
    from typing_extensions import Self

    from .modelfile import ModelFile
    from .runtime.activity import Activity as Activity
    from .runtime.engine import Engine
    from .runtime.output import Reply
    from .runtime.request import Request as Request

__all__ = [
    "TIERS",
    "Chunk",
    "Completion",
    "Listener",
    "Logprobs",
    "Model",
    "Prompt",
    "Stats",
    "generate",
    "joined",
    "load",
]

ModelName = str | os.PathLike[str]
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_READ_AHEAD = 32  # chunks by which other requests' steps may take a stream ahead of its reader


class Model:
    """What `load` returns. Threads may share it, and their requests are batched.

    `generate`, `stream`, their forms for batches and asyncio, `logits`, `tokenizer`, `info` and `close` are public.
    The rest serves this package's commands.
    """

    def __init__(self, model: ModelName, options: LoadOptions, learns: bool = True) -> None:
        # Imports come late, so that --help needs no numpy, and a wrong file or option is reported without torch.
        from .modelfile import open_model

        template = None
        if options.chat_template is not None:
            from .text.template_file import read_template

            template = read_template(options.chat_template)
        file = open_model(model, check=_check_before_download)
        from .runtime.activity import info_of
        from .runtime.checking import read_checked
        from .runtime.driver import Driver, begin_load
        from .runtime.engine import Engine
        from .runtime.prompt_scores import ScoreCache
        from .runtime.request import RequestMaker
        from .runtime.sampling_defaults import filters_of
        from .text.chat import ChatTemplate

        unloaded, self.tokenizer = read_checked(file)
        self.vocabulary = unloaded.config.vocabulary
        self.template = ChatTemplate(file.metadata, self.tokenizer, template)
        self.filters, self._score_cache = filters_of(file.metadata), ScoreCache()
        begin_load()
        self._driver = Driver(Engine(unloaded, options, learns))
        self.path, self.context, self.parallel = file.paths[0], self.engine.plan.context, self.engine.plan.parallel
        self._requests = RequestMaker(self.tokenizer, self.template, self.filters, self.vocabulary, self.context)
        self.info = info_of(self.engine, self.filters)

    def stream(self, prompt: Prompt, **sampling: Any) -> Generator[Chunk, None, None]:
        """Yield the reply to text, token ids or chat messages as it is made. Bad input raises before that."""
        return self.stream_request(self.make_request(prompt, parse(Sampling, sampling)))

    def generate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """Return the whole of what `stream` would yield."""
        request, listener = self.make_request(prompt, parse(Sampling, sampling)), Listener()
        with self._queued(request, listener), self._driver.turn(listener.has_ended) as goes_on:
            while goes_on():  # `run_until` would put one more frame above every kernel launch
                self.engine.step()
        return joined(listener.take())

    def generate_batch(self, prompts: Iterable[Prompt], **sampling: Any) -> list[Completion]:
        """Return what `generate` would for each prompt, in order. All are checked before any runs."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise ArgumentError(f"prompts must be a list of prompts, not {type(prompts).__name__}; or use generate")
        options, requests = parse(Sampling, sampling), []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self.make_request(prompt, options))
            except ArgumentError as error:
                raise ArgumentError(f"prompt {index}: {error}") from error
        listeners = [Listener() for _ in requests]
        with contextlib.ExitStack() as queued:
            for request, listener in zip(requests, listeners, strict=True):
                queued.enter_context(self._queued(request, listener))
            for listener in listeners:
                self._driver.run_until(listener.has_ended)
        return [joined(listener.take()) for listener in listeners]

    async def agenerate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """As `generate`, for asyncio. Cancelling the task cancels the reply."""
        request, listener = await self._make_request_on_a_thread(prompt, sampling), LoopListener(streams=False)
        with self._queued(request, listener, in_background=True):
            await listener.wait()
        return joined(listener.take())

    async def astream(self, prompt: Prompt, **sampling: Any) -> AsyncGenerator[Chunk, None]:
        """As `stream`, for asyncio. Cancelling the task, or closing the generator, cancels the reply."""
        request, listener = await self._make_request_on_a_thread(prompt, sampling), LoopListener(streams=True)
        with self._queued(request, listener, in_background=True):
            while True:
                await listener.wait()
                yield (chunk := listener.next_chunk())
                if chunk.finish_reason:
                    return

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """Return float32 [len(ids), vocabulary] on the CPU, from an empty context."""
        from .runtime.forcing import all_logits
        from .text.tokenizer import check_ids

        return all_logits(self.engine, check_ids(ids, self.vocabulary), self._driver.run_until)

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        if self._driver.is_inherited:  # its threads, and its template's process, are the parent's
            return
        self.template.close()
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        """The engine, for benchmarks that have the model to themselves. It raises once the model is closed."""
        return self._driver.engine

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Step the engine until a condition holds, as a stream does for each chunk."""
        self._driver.run_until(is_done)

    def make_request(self, prompt: Prompt, options: Sampling) -> Request:
        return self.make_choices(prompt, options)[0]

    def make_choices(self, prompt: Prompt, options: Sampling, reply_start: str = "", n: int = 1) -> list[Request]:
        """Render, tokenize and check a prompt, once for `n` replies. They will go on from `reply_start`."""
        check_length = self.engine.check_length
        requests = self._requests.make(prompt, options, reply_start, n)
        check_length(len(requests[0].ids))
        return requests

    def tokenize(self, prompt: Prompt, options: Sampling, reply_start: str = "") -> list[int]:
        """Return the ids that a prompt comes to, even if the context cannot hold them."""
        return self._requests.encode(prompt, options, reply_start, to_count=True).ids

    def compile_now(self) -> None:
        """Compile the CPU's kernels with progress, which the first request would do in silence. Call it before any."""
        from .runtime.forcing import compile_on_the_cpu

        compile_on_the_cpu(self.engine)

    def watch(self) -> Callable[[], Activity]:
        """Start counting the experts' uses, and return a function with which any thread can look at the engine."""
        from .runtime.activity import activity_of

        self.engine.runner.experts.keep_tally()
        return lambda: activity_of(self.engine)

    def check_files(self) -> None:
        """Raise if the model is closed, or its file has changed. Any thread may call this."""
        self.engine.runner.check_files()

    def stream_request(self, request: Request) -> Generator[Chunk, None, None]:
        """The engine steps only while this caller, or another, is waiting for it."""
        with self._queued(request, listener := Listener(_READ_AHEAD)):
            while True:
                self._driver.run_until(listener.has_news)
                yield (chunk := listener.next_chunk())
                if chunk.finish_reason:
                    return

    @contextlib.contextmanager
    def _queued(self, request: Request, listener: Listener, in_background: bool = False) -> Iterator[None]:
        """Keep a reply in the engine until the block ends, and drop what is left of it then."""
        reply = self._reply(request, listener)
        try:
            (self._driver.submit if in_background else self.engine.add)(reply)
            yield
        finally:
            reply.is_dropped = True  # the collector may close a stream at any moment, so this takes no lock

    async def _make_request_on_a_thread(self, prompt: Prompt, sampling: dict[str, Any]) -> Request:
        import asyncio  # late, since only its users need it

        return await asyncio.to_thread(self.make_request, prompt, parse(Sampling, sampling))

    def submit(self, request: Request, listener: Listener) -> None:
        """Queue a request, for a background thread to run and to report to the listener."""
        self._driver.submit(self._reply(request, listener))

    def _reply(self, request: Request, listener: Listener) -> Reply:
        from .runtime.output import Reply

        return Reply(request, self.tokenizer, self.context, listener, self._score_cache)


def _check_before_download(file: ModelFile) -> None:
    from .runtime.checking import read_checked

    read_checked(file)


def open_worker(model: ModelName, options: LoadOptions, key: str) -> Callable[[socket.socket], None]:
    """Open a model for `strata-triton worker`, and return the function that serves its experts on a listener."""
    from .modelfile import open_model

    file = open_model(model, check=_check_before_download)
    from .runtime.worker.server import WorkerServer

    return WorkerServer(file, options, key).serve


def load(model: ModelName, **options: Any) -> Model:
    """Load a GGUF path (any shard), a folder that holds one model, or hf:owner/repo[:quant]."""
    return Model(model, parse(LoadOptions, options))


def generate(model: ModelName, prompt: Prompt, **options: Any) -> Completion:
    """Load, generate and close. It takes the keywords of both `load` and `Model.generate`."""
    refuse_unknown(options, LoadOptions, Sampling)
    loading = {name: value for name, value in options.items() if name in options_of(LoadOptions)}
    sampling = Sampling(**{name: value for name, value in options.items() if name not in loading})  # before the load
    with Model(model, LoadOptions(**loading)) as llm:
        return llm.generate(prompt, **vars(sampling))
