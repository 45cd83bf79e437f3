"""The generation loop."""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import replace

from ..text.replies import Parts
from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .request import Request
from .results import Chunk, FinishReason, Logprobs, Stats
from .sampling import Sampler, logprobs_of
from .shared import SharedEngine
from .step import Logits


class _Writer:
    """Draws the reply's tokens one by one, and makes a chunk of each."""

    def __init__(self, tokenizer: Tokenizer, request: Request, limit: int) -> None:
        self._tokenizer, self._request, self._limit = tokenizer, request, limit
        self._sample, self._stream = Sampler(request.options, request.ids), TextStream(request.options.stop)
        self.tokens, self.chunks = list[int](), list[Chunk]()

    @property
    def has_ended(self) -> bool:
        return bool(self.chunks and self.chunks[-1].finish_reason)

    def take(self, logits: Logits) -> int | None:
        """None ends the reply."""
        guide, alternatives = self._request.guide, self._request.options.logprobs
        token = self._sample(logits, guide.allowed() if guide else None)
        if token in self._tokenizer.end_tokens:
            self.end("stop")
            return None
        self.tokens.append(token)
        if guide:
            guide.accept(token)
        is_full = len(self.tokens) == self._limit
        reason: FinishReason | None = "stop" if guide and guide.is_complete else "length" if is_full else None
        self._add([token], reason, [] if alternatives is None else [logprobs_of(logits, token, alternatives)])
        return None if self.has_ended else token

    def end(self, reason: FinishReason) -> None:
        self._add([], reason, [])

    def _add(self, tokens: list[int], reason: FinishReason | None, logprobs: list[Logprobs]) -> None:
        stream, parser = self._stream, self._request.parser
        text = stream.push(b"".join(map(self._tokenizer.bytes_of, tokens)), last=reason is not None)
        reason = "stop" if stream.stopped else reason
        parts = parser.push(text, last=reason is not None) if parser else Parts(content=text)
        if parts.tool_calls and self._request.options.parallel_tool_calls is False:
            parts.tool_calls, reason = parts.tool_calls[:1], "stop"
        self.chunks.append(
            Chunk(text, tokens, reason, **vars(parts), logprobs=logprobs, stop_string=stream.stop_string)
        )


def reply(shared: SharedEngine, tokenizer: Tokenizer, request: Request) -> Generator[Chunk, None, None]:
    """A chunk per token. If another request uses the model in between, this one goes on from a checkpoint."""
    prompt, most, cancel = request.ids, request.options.max_tokens, request.options.cancel
    room = shared.engine.plan.context - len(prompt)
    limit = room if most is None else min(room, most)
    if limit == 0:
        yield Chunk("", [], "length", Stats(len(prompt), 0, 0.0, 0.0))
        return
    writer, identity = _Writer(tokenizer, request, limit), object()
    tokens, chunks = writer.tokens, writer.chunks
    seconds: list[float] = []  # the prompt's, then each window's
    cached, counts = 0, [0] * len(shared.engine.counts())
    while not writer.has_ended:
        sent = len(chunks)
        with shared.turn(identity) as intact:
            before, began = shared.engine.counts(), time.perf_counter()
            if cancel and cancel.is_set():
                writer.end("cancelled")
            elif intact:
                shared.engine.advance(tokens[-1], limit - len(tokens), writer.take)
            else:
                logits, saved = shared.engine.resume(prompt + tokens, request.turn, cancel)
                cached = cached if tokens else saved
                writer.end("cancelled") if cancel and cancel.is_set() else writer.take(logits)
            seconds.append(time.perf_counter() - began)
            counts = [own + now - then for own, now, then in zip(counts, shared.engine.counts(), before, strict=True)]
        if writer.has_ended:
            draws = len(chunks) - (chunks[-1].finish_reason == "cancelled")
            prompt_speed = (len(prompt) - cached) / seconds[0] if draws else 0.0
            decode_speed = (draws - 1) / sum(seconds[1:]) if draws > 1 else 0.0
            stats = Stats(len(prompt), len(tokens), prompt_speed, decode_speed, cached, *counts)
            chunks[-1] = replace(chunks[-1], stats=stats)
        yield from chunks[sent:]
