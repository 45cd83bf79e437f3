"""Markdown that is drawn while it grows."""

import io
import random

import pytest
from rich.console import Console

from strata_triton.cli import drawing

CODE = "".join(f"def f{n}(x):\n    return x + {n}\n\n" for n in range(120))
SHAPES = {
    "paragraphs": "# Title\n\n" + "Some **bold** words\nand `code` here.\n\n> A quote\n\n- a\n- b\n\n---\n\n" * 40,
    "fence": f"Look:\n\n```python\n{CODE}```\nThat is all.",
    "list": "".join(f"- item *{n}* has words\n" for n in range(200)),
    "numbered": "".join(f"{n}. an item with words\n\n" for n in range(101, 300)),
    "nested list": "- top\n" + "".join(f"  - inner {n} has words\n" for n in range(200)) + "- last\n",
    "fence in a list": "1. Do this:\n\n   ```\n"
    + "".join(f"   line {n} of it\n" for n in range(300))
    + "   ```\n2. End",
}
# Their parts are laid out apart, so only their words must be the same.
UNEVEN = {
    "table": "| a | b |\n|---|---|\n" + "".join(f"| x{n} | y{n} |\n" for n in range(400)),
    "one paragraph": "".join(f"w{n} " for n in range(3000)),
    "lines": "".join(f"w{n} v{n}\n" for n in range(1500)),
    "one line of code": "```\n" + "".join(f"w{n} " for n in range(3000)),
    "quote": "".join(f"> w{n} v{n}\n>\n" for n in range(700)),
    "no spaces": "字" * 9000,
}


def drawn(text, monkeypatch, is_streamed):
    """Return the lines that stay on the screen, and the longest text that was parsed."""
    console, rng, parsed = Console(file=io.StringIO(), width=60), random.Random(0), []
    parse = type(drawing._PARSER).parse
    monkeypatch.setattr(drawing._PARSER, "parse", lambda text: parsed.append(len(text)) or parse(drawing._PARSER, text))
    markdown, done = drawing.GrowingMarkdown(console), 0
    while is_streamed and done < len(text):
        markdown.add(piece := text[done : done + rng.randrange(1, 400)])
        markdown.draw()
        done += len(piece)
    markdown.add(text[done:])
    markdown.close()
    return [line.rstrip() for line in console.file.getvalue().splitlines()], max(parsed)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_reply_in_parts_looks_as_it_does_whole_and_no_drawing_sees_much_of_it(shape, monkeypatch):
    lines, longest = drawn(SHAPES[shape], monkeypatch, is_streamed=True)
    assert lines == drawn(SHAPES[shape], monkeypatch, is_streamed=False)[0]
    assert longest < 1400 < len(SHAPES[shape]) / 1.5


@pytest.mark.parametrize("shape", UNEVEN)
def test_a_block_without_an_end_loses_no_word(shape, monkeypatch):
    def words(lines):
        return "".join(word for line in lines for word in line.split() if word[0] in "wvxy字")

    lines, longest = drawn(UNEVEN[shape], monkeypatch, is_streamed=True)
    assert words(lines) == words([UNEVEN[shape]]) and longest < 3500
