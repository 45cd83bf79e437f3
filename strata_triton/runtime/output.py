"""A reply: the sequence that samples its tokens, and turns them into chunks of text, stops and tool calls."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from ..text.replies import Parts
from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .request import Request
from .results import Chunk, FinishReason, Listener, Logprobs, Stats
from .sampler import Sampler
from .sequence import Row, Sampled, Sequence


class Reply(Sequence):
    """It makes a chunk of each token, and hands a step's chunks to the listener when that step has ended."""

    def __init__(self, request: Request, tokenizer: Tokenizer, context: int, listener: Listener) -> None:
        super().__init__(request.ids, request.marks)
        self._request, self._tokenizer, self._listener = request, tokenizer, listener
        self.sampler = Sampler(request.options, len(request.ids), request.matcher)
        self._text, self._end_tokens = TextStream(request.options.stop), tokenizer.end_tokens
        # Only a reply whose text may end it must be detokenized before its next step.
        self._ends_by_text = bool(request.options.stop) or request.options.parallel_tool_calls is False
        self._unparsed = deque[tuple[list[int], FinishReason | None, Logprobs | None]]()
        most = request.options.max_tokens
        self._end = context if most is None else min(context, len(request.ids) + most)  # the greatest length of `ids`
        self._chunks: list[Chunk] = []
        self._draws, self._is_decoding, self._prefill_seconds, self._decode_seconds = 0, False, 0.0, 0.0
        if self._end == len(self.ids):
            self._add([], "length")

    @property
    def room(self) -> int:
        return self._end - len(self.ids)

    @property
    def is_paused(self) -> bool:
        return self._listener.is_behind

    @property
    def is_ending(self) -> bool:
        cancel = self._request.options.cancel
        return self.is_finished or self.is_dropped or (cancel is not None and cancel.is_set())

    def draw(self, row: Row) -> int | None:
        assert isinstance(row, Sampled)
        token, logprobs = row
        self._draws += 1
        if token in self._end_tokens:
            self._add([], "stop")
            return None
        self.ids.append(token)
        reason: FinishReason | None = "length" if len(self.ids) == self._end else None
        if matcher := self._request.matcher:
            matcher.accept(token)
            reason = "stop" if matcher.is_complete else reason
        self._add([token], reason, logprobs)
        return None if self.is_finished else token

    def _add(self, tokens: list[int], reason: FinishReason | None, logprobs: Logprobs | None = None) -> None:
        if self._ends_by_text:
            self._add_chunk(tokens, reason, logprobs)
        else:
            self._unparsed.append((tokens, reason, logprobs))
            self.is_finished |= reason is not None

    def _add_chunk(self, tokens: list[int], reason: FinishReason | None, logprobs: Logprobs | None) -> None:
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
        self.is_finished |= reason is not None

    def stop_if_cancelled(self) -> bool:
        cancel = self._request.options.cancel
        if cancel and cancel.is_set() and not self.is_finished:
            self._add([], "cancelled")
        return self.is_finished or self.is_dropped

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
        while self._unparsed:
            self._add_chunk(*self._unparsed.popleft())
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            self._listener.on_chunk(replace(chunk, stats=self._stats()) if chunk.finish_reason else chunk)

    def fail(self, error: Exception) -> None:
        self.is_finished, self._chunks = True, []
        self._unparsed.clear()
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
