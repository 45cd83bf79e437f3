"""The chat's input and output. Where they are no terminal, they are plain lines."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from ..api import Chunk
from .drawing import GrowingMarkdown
from .texts import piped_lines

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not steer the terminal
_PAUSE = 0.1  # seconds between two drawings, during which the model has the interpreter


def lines_typed(prompt: Callable[[], str]) -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from piped_lines()
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession(key_bindings=keys)
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                yield session.prompt(prompt())


@contextlib.contextmanager
def showing() -> Iterator[Callable[[Chunk], None]]:
    """Yields a function that adds a chunk to the reply on display."""
    if not sys.stdout.isatty():
        yield _print
        print(flush=True)
        return
    with contextlib.closing(_Page(Console())) as page:
        yield page.add


def _print(chunk: Chunk) -> None:
    print(chunk.reasoning, end="", file=sys.stderr, flush=True)
    print(chunk.content, end="", flush=True)


class _Page:
    """Thinking is dim, and the answer is Markdown."""

    def __init__(self, console: Console) -> None:
        self._console, self._answer, self._has_thought, self._due = console, GrowingMarkdown(console), False, 0.0

    def add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._has_thought = True
            self._console.out(_CONTROLS.sub("", chunk.reasoning), end="", style="dim", highlight=False)
        if chunk.content:
            self._end_thought()
            self._answer.add(_CONTROLS.sub("", chunk.content))
        if time.monotonic() >= self._due:
            self._answer.draw()
            self._due = time.monotonic() + _PAUSE

    def _end_thought(self) -> None:
        if self._has_thought:
            self._has_thought = False
            self._console.line(2)

    def close(self) -> None:
        self._end_thought()
        self._answer.close()
