"""`load`, and the model that it returns."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

from .modelfile import open_model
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
from .runtime.results import Chunk, Completion
from .text.chat import ChatTemplate
from .text.prompt import Prompt, PromptEncoder
from .text.tokenizer import Tokenizer, check_ids

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self, Unpack

ModelName = str | os.PathLike[str]


class Model:
    """What `load` returns; the constructor is not public. Threads may share it; their requests take turns."""

    def __init__(self, model: ModelName, options: LoadOptions) -> None:
        file = open_model(model)
        # Imported late, so that a wrong file or option is reported without the wait for torch.
        from .models import read_config
        from .runtime.engine import Engine
        from .runtime.shared import SharedEngine

        config = read_config(file)
        self.tokenizer = Tokenizer(file.metadata)
        if len(self.tokenizer) > config.vocabulary:
            raise file.metadata.error(
                f"it has {len(self.tokenizer)} tokens but only {config.vocabulary} embeddings; convert the model again"
            )
        self._template = ChatTemplate(file.metadata, self.tokenizer)
        self._encode = PromptEncoder(self.tokenizer, self._template, config.vocabulary)
        self._shared = SharedEngine(Engine(file, config, options))

    def stream(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Generator[Chunk, None, None]:
        """The reply to text, token ids or chat messages, as it is made. Bad input raises before the first chunk."""
        from .runtime.reply import reply

        options, engine = parse(Sampling, sampling), self._shared.engine
        ids, turn = self._encode(prompt, options.chat_template_kwargs)
        engine.check_length(len(ids))
        return reply(self._shared, self.tokenizer, ids, turn, options)

    def generate(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Completion:
        """The whole of what `stream` yields."""
        with self._shared.lock:
            chunks = list(self.stream(prompt, **sampling))
        reason, stats = chunks[-1].finish_reason, chunks[-1].stats
        assert reason and stats
        tokens = [token for chunk in chunks for token in chunk.tokens]
        return Completion("".join(chunk.text for chunk in chunks), tokens, reason, stats)

    def logits(self, ids: Sequence[int]) -> torch.Tensor:
        """float32 [len(ids), vocabulary] on the CPU, from an empty context."""
        with self._shared.turn(object()):
            engine = self._shared.engine
            return engine.all_logits(check_ids(ids, engine.config.vocabulary))

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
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
