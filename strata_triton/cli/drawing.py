"""Draw Markdown in a terminal as it grows. What is settled is printed once, so only a short tail is drawn again."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])  # Rich's drops the T of List<T>
# Characters of the tail, past which a block is settled in parts, and past which even a paragraph or a line is.
_LONG_BLOCK, _LONG_LINE = 800, 3000
_TELLING_START = 8  # characters of a line that show what it begins: "12" may yet become a list's next item

Lines = list[list[Segment]]


class _Code(CodeBlock):
    """It has no empty lines above and below, which would show between a long block's parts."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True, padding=(0, 1))


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}


class _Cut(NamedTuple):
    line: int  # the first that stays in the tail
    context: list[int]  # earlier lines that the tail needs to be parsed, such as a fence's opening
    repeats_context: bool = False  # a table's further part has its header again
    ends_block: bool = False


def _find_cut(lines: list[str]) -> _Cut | None:
    """Find the last place before which nothing will change: between blocks, or else within a long one."""
    parsed = _PARSER.parse("".join(lines))
    tokens = [(token.type, token.level, token.map[0], token.map[1]) for token in parsed if token.map]
    known = len(lines) - (len(lines[-1]) < _TELLING_START)
    if len(starts := [start for _, level, start, _ in tokens if level == 0 and start < known]) > 1:
        return _Cut(starts[-1], [], ends_block=True)
    if not tokens or sum(map(len, lines)) <= _LONG_BLOCK:
        return None

    def items_around(line: int) -> list[int]:
        return [start for kind, _, start, end in tokens if kind == "list_item_open" and start < line < end]

    kind, _, start, end = tokens[-1]
    whole = [line for line in range(start + 1, min(end, len(lines) - 1)) if lines[line].strip(" >\n")]
    if kind == "fence" and whole:
        return _Cut(whole[-1] + 1, [*items_around(start), start, whole[-1]])
    rows = [start for kind, _, start, _ in tokens if kind == "tr_open"]
    if tokens[0][0] == "table_open" and len(rows) > 2:
        return _Cut(rows[-1], [rows[0], rows[0] + 1], repeats_context=True)
    items = [start for kind, _, start, _ in tokens if kind == "list_item_open"]
    return _Cut(items[-1], items_around(items[-1])) if len(items) > 1 else None


class GrowingMarkdown:
    def __init__(self, console: Console) -> None:
        self._console, self._live = console, Live(console=console, auto_refresh=False, transient=True)
        self._tail, self._printed = "", 0  # so many of the tail's drawn lines are context, and have been printed
        self._needs_gap = False

    def add(self, text: str) -> None:
        self._tail += text

    def draw(self) -> None:
        if not self._tail:
            return
        self._settle()
        if len(self._tail) > _LONG_LINE:
            last = len(self._tail) - _TELLING_START
            space = self._tail.rfind(" ", _LONG_LINE // 2, last) + 1 or last
            self._tail = f"{self._tail[:space]}\n\n{self._tail[space:]}"
            self._settle()
        self._live.start()
        last_screenful = self._new_lines(self._tail)[-max(self._console.height - 2, 1) :]
        self._live.update(SegmentLines(last_screenful, True), refresh=True)

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
        self._console.print(SegmentLines(self._new_lines(self._tail), True), end="")

    def _settle(self) -> None:
        lines = [f"{line}\n" for line in self._tail.split("\n")]  # as the parser counts them, unlike splitlines
        lines[-1] = lines[-1][:-1]
        if (cut := _find_cut(lines)) is None:
            return
        settled, context = "".join(lines[: cut.line]), "".join(lines[line] for line in cut.context)
        self._live.update("")
        self._console.print(SegmentLines(drawn := self._new_lines(settled), True), end="")
        self._tail = context + "".join(lines[cut.line :])
        self._needs_gap = cut.ends_block and not (drawn and _is_empty(drawn[-1]))
        self._printed = len(self._lines(context)) if context and not cut.repeats_context else 0

    def _new_lines(self, text: str) -> Lines:
        lines = self._lines(text)[self._printed :]
        return [[], *lines] if self._needs_gap and lines else lines

    def _lines(self, text: str) -> Lines:
        markdown = _Markdown("", hyperlinks=False)
        markdown.parsed = _PARSER.parse(text)
        lines = self._console.render_lines(markdown, pad=False)
        return lines[1:] if lines and _is_empty(lines[0]) else lines  # Rich starts a list with an empty line


def _is_empty(line: list[Segment]) -> bool:
    return not any(segment.text for segment in line)
