"""A reply: the sequence that samples its tokens, and turns them into chunks of text, stops and tool calls."""

from __future__ import annotations

from dataclasses import replace

from ..text.replies import Parts
from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .request import Request
from .results import Chunk, FinishReason, Listener, Logprobs, Stats
from .sampler import Sampler, logprobs_of
from .sequence import Logits, Sequence


class Reply(Sequence):
    """It makes a chunk of each token, and hands a step's chunks to the listener when that step has ended."""

    def __init__(self, request: Request, tokenizer: Tokenizer, context: int, listener: Listener) -> None:
        super().__init__(request.ids, request.marks)
        self._request, self._tokenizer, self._listener = request, tokenizer, listener
        self._sampler, self._text = Sampler(request.options, request.ids), TextStream(request.options.stop)
        most = request.options.max_tokens
        self._end = context if most is None else min(context, len(request.ids) + most)  # the greatest length of `ids`
        self._chunks: list[Chunk] = []
        self._draws, self._is_decoding, self._prefill_seconds, self._decode_seconds = 0, False, 0.0, 0.0
        if self.room == 0:
            self._add_chunk([], "length")

    @property
    def room(self) -> int:
        return self._end - len(self.ids)

    @property
    def is_paused(self) -> bool:
        return self._listener.is_behind

    def draw(self, logits: Logits) -> int | None:
        matcher, alternatives = self._request.matcher, self._request.options.logprobs
        token = self._sampler.sample(logits, matcher.allowed() if matcher else None)
        self._draws += 1
        if token in self._tokenizer.end_tokens:
            self._add_chunk([], "stop")
            return None
        self.ids.append(token)
        reason: FinishReason | None = "length" if self.room == 0 else None
        if matcher:
            matcher.accept(token)
            reason = "stop" if matcher.is_complete else reason
        self._add_chunk([token], reason, None if alternatives is None else logprobs_of(logits, token, alternatives))
        return None if self.is_finished else token

    def _add_chunk(self, tokens: list[int], reason: FinishReason | None, logprobs: Logprobs | None = None) -> None:
        """Detokenize and parse. A stop string or a first tool call may end the reply here."""
        text = self._text.push(b"".join(map(self._tokenizer.bytes_of, tokens)), last=reason is not None)
        if self._text.stopped:
            reason = "stop"
        parser = self._request.parser
        parts = parser.push(text, last=reason is not None) if parser else Parts(content=text)
        if parts.tool_calls and self._request.options.parallel_tool_calls is False:
            parts.tool_calls, reason = parts.tool_calls[:1], "stop"
        listed, stop_string = [logprobs] if logprobs else [], self._text.stop_string
        self._chunks.append(Chunk(text, tokens, reason, **vars(parts), logprobs=listed, stop_string=stop_string))
        self.is_finished = reason is not None

    def stop_if_cancelled(self) -> bool:
        cancel = self._request.options.cancel
        if cancel and cancel.is_set() and not self.is_finished:
            self._add_chunk([], "cancelled")
        return super().stop_if_cancelled()

    def on_start(self) -> None:
        self._listener.on_start()

    def on_device_busy(self) -> None:
        self._listener.on_device_busy()

    def on_step_end(self, seconds: float) -> None:
        if self._is_decoding:
            self._decode_seconds += seconds
        else:
            self._prefill_seconds += seconds
        self._is_decoding = self._draws > 0
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            self._listener.on_chunk(replace(chunk, stats=self._stats()) if chunk.finish_reason else chunk)

    def fail(self, error: Exception) -> None:
        self.is_finished, self._chunks = True, []
        self._listener.on_error(error)

    def _stats(self) -> Stats:
        prompt, cached, counts = self.prompt_tokens, self.cached_tokens or 0, vars(self.counters).copy()
        del counts["routes"]
        return Stats(
            prompt_tokens=prompt,
            completion_tokens=len(self.ids) - prompt,
            prompt_tok_s=(prompt - cached) / self._prefill_seconds if self._draws else 0.0,
            decode_tok_s=(self._draws - 1) / self._decode_seconds if self._draws > 1 else 0.0,
            cached_tokens=cached,
            expert_hits=self.counters.expert_hits,
            **counts,
        )
