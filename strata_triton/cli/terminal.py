"""The chat's input and output. Where they are no terminal, they are plain lines."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

from ..api import Chunk

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not steer the terminal
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])  # Rich's drops the T of List<T>
_LEAST_PAUSE = 0.08
_DRAWING_SHARE = 0.02  # of the time. A long reply is drawn less often, so that the model keeps its speed.


def lines_typed() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    with contextlib.suppress(EOFError):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                yield session.prompt()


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
    """Thinking is dim. Of the Markdown, the last screenful is drawn as it grows, and all of it at the end."""

    def __init__(self, console: Console) -> None:
        self._console, self._text, self._has_thought, self._due = console, "", False, 0.0
        self._live = Live(console=console, auto_refresh=False, transient=True)

    def add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._has_thought = True
            self._console.out(_CONTROLS.sub("", chunk.reasoning), end="", style="dim", highlight=False)
        self._text += _CONTROLS.sub("", chunk.content)
        if self._text and (began := time.monotonic()) >= self._due:
            self._end_thought()
            self._live.start()
            self._live.update(SegmentLines(self._lines()[-max(self._console.height - 2, 1) :], True), refresh=True)
            self._due = began + max(_LEAST_PAUSE, (time.monotonic() - began) / _DRAWING_SHARE)

    def _end_thought(self) -> None:
        if self._has_thought:
            self._has_thought = False
            self._console.line(2)

    def _markdown(self) -> Markdown:
        markdown = Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(self._text)
        return markdown

    def _lines(self) -> list[list[Segment]]:
        return self._console.render_lines(self._markdown(), pad=False)

    def close(self) -> None:
        self._live.stop()
        self._end_thought()
        self._console.print(self._markdown())
