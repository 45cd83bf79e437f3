"""The generation loop."""

from __future__ import annotations

import time
from collections.abc import Generator

from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .options import Sampling
from .results import Chunk, FinishReason, Stats
from .sampling import Sampler
from .shared import SharedEngine


def reply(
    shared: SharedEngine, tokenizer: Tokenizer, prompt: list[int], turn: int, options: Sampling
) -> Generator[Chunk, None, None]:
    """A chunk per token. If another request uses the model in between, this one goes on from a checkpoint.

    The next turn's prompt is expected to follow this one at least up to `turn`.
    """
    room = shared.engine.plan.context - len(prompt)
    limit = room if options.max_tokens is None else min(room, options.max_tokens)
    sample, stream, identity = Sampler(options, prompt), TextStream(options.stop), object()
    tokens: list[int] = []
    seconds: list[float] = []  # the prompt's, then each step's
    cached, counts = 0, [0, 0, 0]

    def last_chunk(text: str, new: list[int], reason: FinishReason) -> Chunk:
        prompt_speed = (len(prompt) - cached) / seconds[0] if seconds else 0.0
        decode_speed = (len(seconds) - 1) / sum(seconds[1:]) if seconds[1:] else 0.0
        return Chunk(text, new, reason, Stats(len(prompt), len(tokens), prompt_speed, decode_speed, cached, *counts))

    if limit == 0:
        yield last_chunk("", [], "length")
    while len(tokens) < limit:
        with shared.turn(identity) as intact:
            before, began = shared.engine.counts(), time.perf_counter()
            if intact:
                logits = shared.engine.step(tokens[-1])
            else:
                logits, saved = shared.engine.resume(prompt + tokens, turn)
                cached = cached if tokens else saved
            token = sample(logits)
            seconds.append(time.perf_counter() - began)
            counts = [own + now - then for own, now, then in zip(counts, shared.engine.counts(), before, strict=True)]
        if token in tokenizer.end_tokens:
            yield last_chunk(stream.push(b"", last=True), [], "stop")
            return
        tokens.append(token)
        text = stream.push(tokenizer.bytes_of(token), last=len(tokens) == limit)
        if stream.stopped or len(tokens) == limit:
            yield last_chunk(text, [token], "stop" if stream.stopped else "length")
            return
        yield Chunk(text, [token])
