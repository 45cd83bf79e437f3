"""The chat's turns and commands."""

from __future__ import annotations

import dataclasses
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..api import Chunk, Model, joined
from ..options import Sampling
from ..support.errors import PromptTooLongError, StrataError
from ..support.signals import handling
from .terminal import lines_typed, showing

_HELP = "/clear starts afresh, /undo takes back a turn, /exit or Ctrl-D leaves. Ctrl-C stops a reply."


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Conversation:
    def __init__(self, llm: Model, sampling: Sampling, system: str | None) -> None:
        self._llm, self._sampling = llm, dataclasses.replace(sampling, parse_special=False)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []

    def run(self) -> None:
        _note(_HELP)
        for line in lines_typed():
            if (command := line.strip()) in ("/exit", "/quit"):
                return
            if command in ("/clear", "/undo"):
                del self._turns[0 if command == "/clear" else -2 :]
            elif command.startswith("/") and command[1:].isalpha():
                _note(_HELP)
            elif command:
                try:
                    self._answer({"role": "user", "content": line})
                except StrataError as error:
                    _note(f"error: {error}")

    def _answer(self, question: dict[str, Any]) -> None:
        chunks, cancel = [], threading.Event()
        # An exception in the middle of a step would cost the conversation its cache.
        with handling(signal.SIGINT, lambda *_: cancel.set()):
            stream = self._start(question, dataclasses.replace(self._sampling, cancel=cancel))
            with showing() as show:
                for chunk in stream:
                    chunks.append(chunk)
                    show(chunk)
            reply = joined(chunks)
            if reply.tokens or reply.finish_reason != "cancelled":
                thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
                self._turns += [question, {"role": "assistant", "content": reply.content, **thought}]
            _note(f"[{reply.finish_reason}] {reply.stats.summary()}")

    def _start(self, question: dict[str, Any], options: Sampling) -> Iterator[Chunk]:
        """Forgets the oldest turns until there is room for a reply. A question that cannot fit costs none."""
        context, turns = self._llm.context, self._turns
        room = min(context // 4, options.max_tokens or context)
        while True:
            try:
                request = self._llm.make_request([*self._system, *turns, question], options)
                if len(request.ids) + room <= context or not turns:
                    break
            except PromptTooLongError:
                if not turns:
                    raise
            turns = turns[2:]
        if forgotten := (len(self._turns) - len(turns)) // 2:
            _note(f"the context is nearly full, so {forgotten} early turns are forgotten; --context gives more room")
        self._turns = turns
        return self._llm.stream_request(request)
