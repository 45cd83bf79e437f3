"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .runtime.options import (
    Keywords,
    LoadKeywords,
    LoadOptions,
    Sampling,
    SamplingKeywords,
    names_of,
    parse,
    refuse_unknown,
)
from .runtime.results import Chunk, Completion, joined

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self, Unpack

ModelName = str | os.PathLike[str]
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Model:
    """What `load` returns; the constructor is not public. Threads may share it; their requests take turns."""

    def __init__(self, model: ModelName, options: LoadOptions) -> None:
        # Imports come late, so that --help needs no numpy, and a wrong file or option is reported without torch.
        from .modelfile import open_model

        file = open_model(model)
        from .models import read_config
        from .runtime.engine import Engine
        from .runtime.request import Requests
        from .runtime.shared import SharedEngine
        from .text.chat import ChatTemplate
        from .text.tokenizer import Tokenizer

        config = read_config(file)
        self.tokenizer = Tokenizer(file.metadata)
        if len(self.tokenizer) > config.vocabulary:
            raise file.metadata.error(
                f"it has {len(self.tokenizer)} tokens but only {config.vocabulary} embeddings; convert the model again"
            )
        self._template = ChatTemplate(file.metadata, self.tokenizer)
        self._shared = SharedEngine(engine := Engine(file, config, options))
        self._path, self._context = file.paths[0], engine.plan.context
        self._requests = Requests(self.tokenizer, self._template, config.vocabulary, self._context)

    def stream(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Generator[Chunk, None, None]:
        """The reply to text, token ids or chat messages, as it is made. Bad input raises before the first chunk."""
        return self._stream(prompt, parse(Sampling, sampling))[1]

    def _stream(
        self, prompt: Prompt, options: Sampling, reply_start: str = ""
    ) -> tuple[int, Generator[Chunk, None, None]]:
        """The prompt's length, and the reply, which goes on from `reply_start`."""
        from .runtime.reply import reply

        engine = self._shared.engine
        request = self._requests.make(prompt, options, reply_start)
        engine.check_length(len(request.ids))
        return len(request.ids), reply(self._shared, self.tokenizer, request)

    def generate(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Completion:
        """The whole of what `stream` yields."""
        with self._shared.lock:
            return joined(list(self.stream(prompt, **sampling)))

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """float32 [len(ids), vocabulary] on the CPU, from an empty context."""
        from .text.tokenizer import check_ids

        with self._shared.turn(object()):
            engine = self._shared.engine
            return engine.all_logits(check_ids(ids, engine.config.vocabulary))

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        self._template.close()
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(model: ModelName, **options: Unpack[LoadKeywords]) -> Model:
    """Load a GGUF path (any shard), a folder that holds one model, or hf:owner/repo[:quant]."""
    return Model(model, parse(LoadOptions, options))


def generate(model: ModelName, prompt: Prompt, **options: Unpack[Keywords]) -> Completion:
    """Load, generate and close. It takes the keywords of both `load` and `Model.generate`."""
    refuse_unknown(options, names_of(LoadOptions, Sampling))
    loading = {name: value for name, value in options.items() if name in names_of(LoadOptions)}
    sampling = {name: value for name, value in options.items() if name not in loading}
    checked = parse(Sampling, sampling)  # before the long load
    with Model(model, parse(LoadOptions, loading)) as llm:
        return llm.generate(prompt, **vars(checked))
