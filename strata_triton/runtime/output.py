"""A reply: the sequence that samples its tokens, and turns them into chunks of text, stops and tool calls."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any

from ..text.call_hold import CallHold
from ..text.calls import Delta
from ..text.replies import Parts, merged
from ..text.streaming import TextStream
from ..text.tokenizer import Tokenizer
from .prompt_scores import PromptScores, ScoreCache
from .request import Request
from .results import Chunk, FinishReason, Listener, Logprobs, Stats
from .sampler import Sampler
from .sequence import Row, Sampled, Sequence


class Reply(Sequence):
    """It makes a chunk of each token, and hands a step's chunks to the listener when that step has ended."""

    sampler: Sampler

    def __init__(
        self, request: Request, tokenizer: Tokenizer, context: int, listener: Listener, score_cache: ScoreCache
    ) -> None:
        super().__init__(request.ids, request.marks)
        options, self._request, self._tokenizer, self._listener = request.options, request, tokenizer, listener
        self.sampler = Sampler(options, len(request.ids), request.matcher)
        self._end_tokens = tokenizer.end_tokens
        self._hold = CallHold(request.call_matcher) if request.call_matcher else None

        # A reply to text is not taken apart, so stop strings apply to all of it.
        self._splitter, self._budget = request.framing.splitter(request.start), options.thinking_budget
        self._reasoning_tokens = 0
        self._text = TextStream(options.stop, self._splitter, spares_thinking=request.parser is not None)
        self._unparsed = deque[tuple[list[int], FinishReason | None, Logprobs | None]]()
        self._chunks: list[Chunk] = []
        self._draws, self._is_decoding, self._prefill_seconds, self._decode_seconds = 0, False, 0.0, 0.0

        self._score_cache, self._scores = score_cache, None
        if options.prompt_logprobs is not None:
            self._scores = PromptScores(request.ids, options.prompt_logprobs)
            self.on_prompt_logits = self._scores.add
        most = options.max_tokens
        self._end = context if most is None else min(context, len(request.ids) + most)  # the greatest length of `ids`
        if self._end == len(self.ids) and most != 0 and not self._scores:  # nobody has asked for the prefill alone
            self._add([], "length")
        self._close_thinking_if_due()

    def reusable_tokens(self) -> int | None:
        if self._scores is None:
            return None
        self._score_cache.share(self._scores)
        return None if self._scores.is_whole else self._scores.known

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
        if len(self.ids) == self._end:  # only the prefill was wanted
            self._add([], "length")
        elif token in self._end_tokens:
            self._add([], "stop", logprobs)
        else:
            self._append(token, logprobs)
        return None if self.is_finished else token

    def _append(self, token: int, logprobs: Logprobs | None) -> None:
        self.ids.append(token)
        reason: FinishReason | None = "length" if len(self.ids) == self._end else None
        if matcher := self._request.matcher:
            matcher.accept(token)
            reason = "stop" if matcher.is_complete else reason
        rules = self.sampler.matcher, self.sampler.script
        self._add([token], reason, logprobs)
        if self._hold and (parser := self._request.parser) and not self.is_finished:
            self._hold.follow(token, parser.open_call, parser.unread.encode() + self._text.held_back)
            self.sampler.matcher = self._hold.matcher
        self._close_thinking_if_due()
        self.has_new_rules = self.sampler.matcher is not rules[0] or self.sampler.script is not rules[1]

    def _close_thinking_if_due(self) -> None:
        request, sampler = self._request, self.sampler
        if self._budget is None or self._splitter.kind != "thinking" or self._reasoning_tokens < self._budget:
            return
        # A grammar that describes the thinking would refuse half a character.
        if len(self.ids) < len(sampler.script) or (request.matcher and self._text.has_half_a_character):
            return
        # A model that may call a tool is left that choice, unless it uses it to think again.
        has_choice = request.matcher or (request.call_matcher and not sampler.script)
        closing = request.framing.closing + ("" if has_choice else request.framing.answer_opening)
        sampler.force(len(self.ids), self._tokenizer.encode(closing))

    def _add(self, tokens: list[int], reason: FinishReason | None, logprobs: Logprobs | None = None) -> None:
        self._unparsed.append((tokens, reason, logprobs))
        self.is_finished |= reason is not None
        if tokens and self._cannot_wait(tokens[0]):
            self._parse()

    def _cannot_wait(self, token: int) -> bool:
        """Return whether a token's text may end the reply or change its sampling. The device is idle meanwhile."""
        options, parser, replied = self._request.options, self._request.parser, len(self.ids) - self.prompt_tokens
        if self._budget is not None and replied >= self._budget and self._splitter.may_think:
            return True
        return bool(options.stop or (options.tools and parser and parser.may_turn_at(self._tokenizer.bytes_of(token))))

    def _parse(self) -> None:
        while self._unparsed:
            self._add_chunk(*self._unparsed.popleft())

    def _add_chunk(self, tokens: list[int], reason: FinishReason | None, logprobs: Logprobs | None) -> None:
        """Detokenize and parse. A stop string or a first tool call may end the reply here."""
        self._reasoning_tokens += len(tokens) if self._splitter.kind == "thinking" else 0
        text = self._text.push(b"".join(map(self._tokenizer.bytes_of, tokens)), last=reason is not None)
        is_cut = self._text.stopped or reason in ("length", "cancelled")
        reason = "stop" if self._text.stopped else reason
        if parser := self._request.parser:
            deltas = merged(parser.deltas(text, reason is not None, is_cut))
        else:
            deltas = [Delta("content", text)] if text else []
        if self._request.options.parallel_tool_calls is False and "end" in (kinds := [delta.kind for delta in deltas]):
            deltas, reason = deltas[: kinds.index("end") + 1], "stop"
        details: dict[str, Any] = vars(Parts.of(deltas)) | {"deltas": deltas, "stop_string": self._text.stop_string}
        if logprobs:
            details |= {"logprobs": [logprobs]} if tokens else {"end_logprobs": logprobs}
        if self._scores and self._draws:
            details |= {"prompt_logprobs": self._scores.listed(), "first_token": self.ids[0]}
            self._scores = self.on_prompt_logits = None
        self._chunks.append(Chunk(text, tokens, reason, **details))
        self.is_finished |= reason is not None

    def stop_if_cancelled(self) -> bool:
        cancel = self._request.options.cancel
        if cancel and cancel.is_set() and not self.is_finished:
            self._add([], "cancelled")
        return self.is_finished or self.is_dropped

    def on_start(self) -> None:
        self._listener.on_start()
        self._report_progress()

    def _report_progress(self) -> None:
        if self.table and not self._is_decoding:
            self._listener.on_prompt_progress(min(self.table.length, self.prompt_tokens), self.cached_tokens or 0)

    def on_device_busy(self) -> None:
        self._listener.on_device_busy()

    def on_step_end(self, seconds: float) -> None:
        if self._is_decoding:
            self._decode_seconds += seconds
        else:
            self._prefill_seconds += seconds
            self._report_progress()
        self._is_decoding = self._draws > 0
        self._parse()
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
            reasoning_tokens=self._reasoning_tokens,
            expert_hits=self.counters.expert_hits,
            **counts,
        )
