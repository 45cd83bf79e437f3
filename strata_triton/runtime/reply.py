"""The generation loop."""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import replace

from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .options import Sampling
from .results import Chunk, Stats
from .sampling import Sampler
from .shared import SharedEngine
from .step import Logits


class _Writer:
    """Draws the reply's tokens one by one, and makes a chunk of each."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: Sampling, limit: int) -> None:
        self._tokenizer, self._sample, self._stream = tokenizer, Sampler(options, prompt), TextStream(options.stop)
        self._limit, self.tokens, self.chunks = limit, list[int](), list[Chunk]()

    def take(self, logits: Logits) -> int | None:
        """None ends the reply."""
        token, stream = self._sample(logits), self._stream
        if token in self._tokenizer.end_tokens:
            self.chunks.append(Chunk(stream.push(b"", last=True), [], "stop"))
            return None
        self.tokens.append(token)
        is_full = len(self.tokens) == self._limit
        text = stream.push(self._tokenizer.bytes_of(token), last=is_full)
        self.chunks.append(Chunk(text, [token], "stop" if stream.stopped else "length" if is_full else None))
        return None if stream.stopped or is_full else token


def reply(
    shared: SharedEngine, tokenizer: Tokenizer, prompt: list[int], turn: int, options: Sampling
) -> Generator[Chunk, None, None]:
    """A chunk per token. If another request uses the model in between, this one goes on from a checkpoint.

    The next turn's prompt is expected to follow this one at least up to `turn`.
    """
    room = shared.engine.plan.context - len(prompt)
    limit = room if options.max_tokens is None else min(room, options.max_tokens)
    if limit == 0:
        yield Chunk("", [], "length", Stats(len(prompt), 0, 0.0, 0.0))
        return
    writer, identity = _Writer(tokenizer, prompt, options, limit), object()
    tokens, chunks = writer.tokens, writer.chunks
    seconds: list[float] = []  # the prompt's, then each window's
    cached, counts = 0, [0] * len(shared.engine.counts())
    while not (chunks and chunks[-1].finish_reason):
        sent = len(chunks)
        with shared.turn(identity) as intact:
            before, began = shared.engine.counts(), time.perf_counter()
            if intact:
                shared.engine.advance(tokens[-1], limit - len(tokens), writer.take)
            else:
                logits, saved = shared.engine.resume(prompt + tokens, turn)
                cached = cached if tokens else saved
                writer.take(logits)
            seconds.append(time.perf_counter() - began)
            counts = [own + now - then for own, now, then in zip(counts, shared.engine.counts(), before, strict=True)]
        if chunks[-1].finish_reason:
            speeds = (len(prompt) - cached) / seconds[0], (len(chunks) - 1) / sum(seconds[1:]) if seconds[1:] else 0.0
            chunks[-1] = replace(chunks[-1], stats=Stats(len(prompt), len(tokens), *speeds, cached, *counts))
        yield from chunks[sent:]
