"""`load`, and the model that it returns. The command line and the server use the runtime through this module alone."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .options import LoadOptions, Sampling, options_of, parse, refuse_unknown
from .runtime.results import Chunk, Completion, Listener, Stats, joined

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

    from .runtime.engine import Engine
    from .runtime.output import Reply
    from .runtime.request import Request

__all__ = ["Chunk", "Completion", "Listener", "Model", "Prompt", "Stats", "generate", "joined", "load"]

ModelName = str | os.PathLike[str]
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Model:
    """What `load` returns. Threads may share it, and their requests take turns.

    `generate`, `stream`, `logits`, `tokenizer` and `close` are public. The rest serves this package's commands.
    """

    def __init__(self, model: ModelName, options: LoadOptions, learns: bool = True) -> None:
        # Imports come late, so that --help needs no numpy, and a wrong file or option is reported without torch.
        from .modelfile import open_model

        file = open_model(model)
        from .models import read_model
        from .runtime.driver import Driver
        from .runtime.engine import Engine
        from .runtime.request import RequestMaker
        from .text.chat import ChatTemplate
        from .text.tokenizer import Tokenizer

        unloaded = read_model(file)
        self.tokenizer, self.vocabulary = Tokenizer(file.metadata), unloaded.config.vocabulary
        if len(self.tokenizer) > self.vocabulary:
            raise file.metadata.error(
                f"it has {len(self.tokenizer)} tokens but only {self.vocabulary} embeddings; convert the model again"
            )
        self.template = ChatTemplate(file.metadata, self.tokenizer)
        self._driver = Driver(Engine(unloaded, options, learns))
        self.path, self.context = file.paths[0], self.engine.plan.context
        self._requests = RequestMaker(self.tokenizer, self.template, self.vocabulary, self.context)

    def stream(self, prompt: Prompt, **sampling: Any) -> Generator[Chunk, None, None]:
        """Yield the reply to text, token ids or chat messages as it is made. Bad input raises before that."""
        return self.stream_request(self.make_request(prompt, parse(Sampling, sampling)))

    def generate(self, prompt: Prompt, **sampling: Any) -> Completion:
        """Return the whole of what `stream` would yield. No other thread's request comes between its tokens."""
        listener = Listener()
        reply = self._reply(self.make_request(prompt, parse(Sampling, sampling)), listener)
        with self._driver.turn(reply):
            while reply in self.engine.scheduler.queue:
                self.engine.step()
        return joined(listener.take())

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """Return float32 [len(ids), vocabulary] on the CPU, from an empty context."""
        from .runtime.forcing import all_logits
        from .text.tokenizer import check_ids

        with self._driver.lock:
            return all_logits(self.engine, check_ids(ids, self.vocabulary))

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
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

    def make_request(self, prompt: Prompt, options: Sampling, reply_start: str = "") -> Request:
        """Render, tokenize and check a prompt. The reply will go on from `reply_start`."""
        check_length = self.engine.check_length
        request = self._requests.make(prompt, options, reply_start)
        check_length(len(request.ids))
        return request

    def count_tokens(self, prompt: Prompt, options: Sampling, reply_start: str = "") -> int:
        return len(self._requests.encode(prompt, options, reply_start).ids)

    def stream_request(self, request: Request) -> Generator[Chunk, None, None]:
        """Step the engine on the caller's thread, and only while the caller asks for a chunk."""
        listener = Listener()
        reply = self._reply(request, listener)
        while True:
            with self._driver.turn(reply):
                while not (listener.chunks or listener.errors):
                    self.engine.step()
            yield from listener.take()
            if reply.is_finished:
                return

    def submit(self, request: Request, listener: Listener) -> None:
        """Queue a request, for a background thread to run and to report to the listener."""
        self._driver.submit(self._reply(request, listener))

    def _reply(self, request: Request, listener: Listener) -> Reply:
        from .runtime.output import Reply

        return Reply(request, self.tokenizer, self.context, listener)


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
