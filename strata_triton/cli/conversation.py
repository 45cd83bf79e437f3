"""The chat's turns and commands."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..api import Chunk, Model, joined
from ..options import Sampling
from ..support.errors import ArgumentError, PromptTooLongError, StrataError
from ..support.files import is_path, user_path
from ..support.quoting import one_line
from ..support.signals import handling
from ..text.history import Messages
from . import chat_settings, saved_chats
from .terminal import lines_typed, showing

_COMMAND = re.compile(r"/([\w?.!-]*)(?:\s+(.*))?", re.DOTALL)  # a path such as /etc/hosts, or a comment, is none
_HELP = """\
/set [NAME VALUE]  list the sampling settings, or change one, as in
                   /set temp 0.2, /set think off, /set seed default
/system [TEXT]     show or replace the system message; /system off removes it
/save FILE         write the conversation to a file
/load FILE         go on with the conversation in a file
/undo, /clear      take back the last turn, or all
/exit              leave, as Ctrl-D does
Ctrl-C stops a reply, and Alt-Enter breaks the line.
The prompt shows how full the context is."""


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Conversation:
    def __init__(self, llm: Model, sampling: Sampling, system: str | None) -> None:
        self._llm, self._sampling, self._system = llm, dataclasses.replace(sampling, parse_special=False), system
        self._messages: Messages = []
        self._forgotten = 0  # so many of the first are no longer sent, but are still saved
        self._used = 0  # tokens of the context

    def run(self) -> None:
        _note("/help lists the commands, and Ctrl-D leaves.")
        for line in lines_typed(lambda: f"{self._used / self._llm.context:.0%} > "):
            command = _COMMAND.fullmatch(line.strip())
            try:
                if command and command[1].lower() in ("exit", "quit"):
                    return
                if command:
                    self._obey(command[1].lower(), command[2] or "")
                elif line.strip():
                    self._answer({"role": "user", "content": line})
            except StrataError as error:
                _note(f"error: {one_line(str(error))}")

    def _obey(self, name: str, argument: str) -> None:
        plain: dict[str, Callable[[], None]] = {"undo": self._undo, "clear": lambda: self._keep_first(0)}
        with_argument = {"set": self._set, "system": self._set_system, "save": self._save, "load": self._load}
        if name in ("help", "?"):
            _note(_HELP)
        elif name in with_argument:
            with_argument[name](argument)
        elif name not in plain:
            raise ArgumentError(f"there is no command /{name}; see /help, or put a word before it to send it")
        elif argument:
            raise ArgumentError(f"/{name} takes nothing after it")
        else:
            plain[name]()

    def _set(self, argument: str) -> None:
        if not argument:
            _note(chat_settings.listed(self._sampling, self._llm.info.sampling))
            return
        name, value, *_ = *re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""
        self._sampling = chat_settings.changed(self._sampling, name, value)

    def _set_system(self, argument: str) -> None:
        if not argument:
            _note("there is no system message" if self._system is None else one_line(self._system))
            return
        self._system = None if argument.lower() == "off" else argument
        self._count()

    def _save(self, argument: str) -> None:
        saved_chats.save(path := _path_of("save", argument), self._with_system(self._messages))
        _note(f"saved {len(self._messages)} messages to {path}")

    def _load(self, argument: str) -> None:
        messages = saved_chats.load(_path_of("load", argument))
        self._system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        self._messages, self._forgotten = messages, 0
        _note(f"loaded {len(messages)} messages")
        self._count()

    def _undo(self) -> None:
        self._keep_first(max(self._turn_starts(0), default=0))

    def _keep_first(self, count: int) -> None:
        del self._messages[count:]
        self._forgotten = min(self._forgotten, count)
        self._count()

    def _turn_starts(self, first: int) -> list[int]:
        return [index for index in range(first, len(self._messages)) if self._messages[index]["role"] == "user"]

    def _with_system(self, messages: Messages) -> Messages:
        return messages if self._system is None else [{"role": "system", "content": self._system}, *messages]

    def _tokens(self, messages: Messages) -> int:
        try:
            return len(self._llm.tokenize(self._with_system(messages), self._sampling))
        except PromptTooLongError:  # too long even to count
            return sys.maxsize

    def _count(self) -> None:
        remembered = self._messages[self._forgotten :]
        self._used = min(self._tokens(remembered), self._llm.context) if remembered else 0

    def _answer(self, question: dict[str, Any]) -> None:
        chunks, cancel = [], threading.Event()
        # An exception in the middle of a step would cost the conversation its cache.
        with handling(signal.SIGINT, lambda *_: cancel.set()):
            stream = self._start(question, dataclasses.replace(self._sampling, cancel=cancel))
            with showing() as show:
                for chunk in stream:
                    chunks.append(chunk)
                    show(chunk)
            reply, context = joined(chunks), self._llm.context
            if reply.tokens or reply.finish_reason != "cancelled":
                thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
                self._messages += [question, {"role": "assistant", "content": reply.content, **thought}]
                self._used = reply.stats.prompt_tokens + reply.stats.completion_tokens
            _note(f"[{reply.finish_reason}] {reply.stats.summary()}; context: {self._used:,} of {context:,}")

    def _start(self, question: dict[str, Any], options: Sampling) -> Iterator[Chunk]:
        """Start a reply, with room for it in the context. A question that cannot fit costs no earlier turn."""
        llm = self._llm
        most = llm.context - min(llm.context // 4, options.max_tokens or llm.context)

        def prompt_from(first: int) -> Messages:
            return self._with_system([*self._messages[first:], question])

        with contextlib.suppress(PromptTooLongError):
            request = llm.make_request(prompt_from(self._forgotten), options)
            if len(request.ids) <= most:
                return llm.stream_request(request)
        first = self._start_of_the_newer_half(question, most)
        request = llm.make_request(prompt_from(first), options)
        if turns := len(self._turn_starts(self._forgotten)) - len(self._turn_starts(first)):
            _note(f"the context is nearly full, so {turns} early turns are forgotten; --context gives more room")
        self._forgotten = first
        return llm.stream_request(request)

    def _start_of_the_newer_half(self, question: dict[str, Any], most: int) -> int:
        """Half of a prompt's `most` tokens go at once, since each change of the start has the rest read again."""

        def tokens_from(first: int) -> int:
            return self._tokens([*self._messages[first:], question])

        starts = [*self._turn_starts(self._forgotten), len(self._messages)]
        half = (tokens_from(starts[-1]) + most) // 2  # of the room that the system message and the question leave
        found = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda first: tokens_from(first) <= half)
        return starts[found]


def _path_of(command: str, argument: str) -> Path:
    name = argument[1:-1] if re.fullmatch(r"'.*'|\".*\"", argument) else argument  # as a dropped file comes
    if not is_path(name):
        raise ArgumentError(f"/{command} needs the name of a file, as in /{command} chat.json")
    return user_path(name)
