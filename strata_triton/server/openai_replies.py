"""Replies in OpenAI's two forms."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

from ..api import Chunk, Completion, Logprobs, Stats
from ..text.tokenizer import Tokenizer
from .exchange import KEEP_ALIVE_COMMENT, Ask, Progress, event, new_id
from .refusals import RefusalError


class _Writer:
    def __init__(self, prefix: str, kind: str, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool) -> None:
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}
        self._tokenizer, self._ask, self._with_usage = tokenizer, ask, with_usage
        self._choices, self._stats = range(len(ask.prompts) * ask.n), dict[int, Stats]()  # of those that have ended

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [self._stats[index] for index in self._choices[:: self._ask.n]]
        prompt, completion = (
            sum(s.prompt_tokens for s in firsts),
            sum(s.completion_tokens for s in self._stats.values()),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(s.reasoning_tokens for s in self._stats.values())},
        }

    def _whole(self, choices: list[dict[str, Any]], completions: list[Completion]) -> dict[str, Any]:
        self._stats = {index: completion.stats for index, completion in enumerate(completions)}
        numbered = [{"index": index, **choice} for index, choice in enumerate(choices)]
        return self._head | {"choices": numbered, "usage": self._usage()}

    def _event(self, index: int, choice: dict[str, Any], **beside: Any) -> str:
        choices = [{"index": index, "logprobs": None, "finish_reason": None, **choice}]
        return event(self._head | {"choices": choices, **beside} | ({"usage": None} if self._with_usage else {}))

    def _closing(self, index: int, stats: Stats) -> Iterator[str]:
        """End a choice, and the stream if that was the last."""
        self._stats[index] = stats
        if len(self._stats) < len(self._choices):
            return
        if self._with_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _prompt_logprobs(self, part: Chunk | Completion) -> dict[str, Any]:
        """Return vLLM's field for the scores of the prompt, if they were asked for by its name."""
        if not (self._ask.lists_prompt_logprobs and part.prompt_logprobs):
            return {}

        def entries(scored: Logprobs) -> dict[str, Any]:
            ranks = {token: rank for rank, token in enumerate(scored.best, 1)}
            return {
                str(token): {"logprob": value, "rank": ranks.get(token), "decoded_token": self._spelling(token)}
                for token, value in ({scored.token: scored.logprob} | scored.best).items()
            }

        return {"prompt_logprobs": [None, *map(entries, part.prompt_logprobs)]}

    def _spelling(self, token: int) -> str:
        """Parts of characters must differ too, since they are keys."""
        data = self._tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def keep_alive(self) -> str:
        return KEEP_ALIVE_COMMENT

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(for_anthropic=False))


def _without_index(call: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in call.items() if name != "index"}


def _timings(stats: Stats) -> dict[str, float]:
    """Return a reply's figures under llama-server's names."""
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": stats.prompt_tokens - stats.cached_tokens,
        "prompt_per_second": stats.prompt_tok_s,
        "predicted_n": stats.completion_tokens,
        "predicted_per_second": stats.decode_tok_s,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }


class ChatWriter(_Writer):
    def __init__(self, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool) -> None:
        super().__init__("chatcmpl-", "chat.completion" + ".chunk" * ask.streams, model, tokenizer, ask, with_usage)
        self._calls = [0 for _ in self._choices]

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        choices = list(map(self._choice, self._choices, completions))
        return self._whole(choices, completions) | self._prompt_logprobs(completions[0])

    def _choice(self, index: int, completion: Completion) -> dict[str, Any]:
        calls = [_without_index(call) for call in self._calls_in(index, completion)]
        message: dict[str, Any] = {"role": "assistant", "content": completion.content or (None if calls else "")}
        message |= {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        return {
            "message": message,
            "logprobs": self._logprobs(completion),
            "finish_reason": self._reason(index, completion),
        }

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return [self._event(index, {"delta": {"role": "assistant", "content": ""}}) for index in self._choices]

    def progress(self, progress: Progress) -> str:
        total, cached, read, seconds = progress
        fields = {"total": total, "cache": cached, "processed": read, "time_ms": round(1e3 * seconds)}
        return self._event(0, {"delta": {}}, prompt_progress=fields)

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        calls = self._calls_in(index, chunk)
        parts = {"reasoning_content": chunk.reasoning, "content": chunk.content, "tool_calls": calls}
        if (delta := {name: part for name, part in parts.items() if part}) or chunk.logprobs or chunk.prompt_logprobs:
            yield self._event(
                index, {"delta": delta, "logprobs": self._logprobs(chunk), **self._prompt_logprobs(chunk)}
            )
        if chunk.stats:
            timings = {"timings": _timings(chunk.stats)} if self._ask.reports_progress else {}
            yield self._event(index, {"delta": {}, "finish_reason": self._reason(index, chunk)}, **timings)
            yield from self._closing(index, chunk.stats)

    def _calls_in(self, index: int, part: Chunk | Completion) -> list[dict[str, Any]]:
        """Return the calls that begin or go on in a part of a reply."""
        calls: list[dict[str, Any]] = []
        for kind, text, _ in part.deltas:
            if kind == "name":
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"index": self._calls[index], "id": new_id("call_"), "type": "function", "function": function}
                )
                self._calls[index] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls[index] - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = text
        return calls

    def _reason(self, index: int, last: Chunk | Completion) -> str | None:
        return "tool_calls" if self._calls[index] and last.finish_reason == "stop" else last.finish_reason

    def _logprobs(self, part: Chunk | Completion) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self._tokenizer.bytes_of(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*pair) for pair in scored.best.items()]}
            for scored in part.logprobs
        ]
        return {"content": content} if content else None


class TextWriter(_Writer):
    def __init__(self, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool, echo: bool) -> None:
        super().__init__("cmpl-", "text_completion", model, tokenizer, ask, with_usage)
        self._echoes, self._offsets, self._begun = echo, [0 for _ in self._choices], set[int]()

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        return self._whole(list(map(self._choice, self._choices, completions)), completions)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return []

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if chunk.text or chunk.logprobs or chunk.stats or index not in self._begun:
            yield self._event(index, self._choice(index, chunk))
        if chunk.stats:
            yield from self._closing(index, chunk.stats)

    def _choice(self, index: int, part: Chunk | Completion) -> dict[str, Any]:
        text, scored = part.text, list[Logprobs | int](part.logprobs)
        prompt: Any = self._ask.prompts[index // self._ask.n]
        if self._echoes and part.end_logprobs:  # lm-eval takes the last entry for that of a token that was drawn
            scored.append(part.end_logprobs)
        if self._echoes and index not in self._begun:
            text = (prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)) + text
            if self._ask.keywords["logprobs"] is not None and part.first_token is not None:
                scored = [part.first_token, *part.prompt_logprobs, *scored]
                if isinstance(prompt, str) and self._tokenizer.with_bos([]) == [part.first_token]:
                    bos = self._spelling(part.first_token)
                    self._offsets[index] = 0 if prompt.startswith(bos) else -len(bos)  # the text lacks it
        self._begun.add(index)
        choice = {"text": text, "logprobs": self._logprobs(index, scored), "finish_reason": part.finish_reason}
        return choice | self._prompt_logprobs(part)

    def _logprobs(self, index: int, scored: list[Logprobs | int]) -> dict[str, Any] | None:
        """A prompt's first token has no score, and comes as its id."""
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in scored:
            token, logprob, best = (entry, None, None) if isinstance(entry, int) else vars(entry).values()
            best = best and {self._spelling(other): value for other, value in best.items()}
            row = self._spelling(token), logprob, best, max(self._offsets[index], 0)
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.bytes_of(token))  # characters
        return columns if scored else None
