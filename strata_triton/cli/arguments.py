"""Arguments that several commands take."""

from __future__ import annotations

import codecs
import sys
from typing import Annotated

import typer

from ..errors import ArgumentError
from ..files import user_path

_LOADING = "Loading"

ModelName = Annotated[str, typer.Argument(help="A GGUF file (any shard), its folder, or hf:owner/repo:quant.")]
Device = Annotated[str, typer.Option(help="auto, cpu, xpu:N or cuda:N.", rich_help_panel=_LOADING)]
Context = Annotated[int | None, typer.Option(help="Tokens of context.", rich_help_panel=_LOADING)]
Prefill = Annotated[int | None, typer.Option(help="Tokens per prompt chunk.", rich_help_panel=_LOADING)]
Threads = Annotated[int | None, typer.Option(help="Workers on the CPU.", rich_help_panel=_LOADING)]
Precision = Annotated[str, typer.Option(help="fast, or exact for float32 throughout.", rich_help_panel=_LOADING)]
PromptPath = Annotated[
    str | None, typer.Option(help="auto, xmx, xmx-staged or onemkl: how a GPU reads prompts.", rich_help_panel=_LOADING)
]
GateUpMax = Annotated[
    int | None,
    typer.Option(help="Tokens per expert above which staged gate and up go to onemkl.", rich_help_panel=_LOADING),
]
PrefillTiming = Annotated[bool | None, typer.Option(help="Print each chunk's phases.", rich_help_panel=_LOADING)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_text(name: str) -> str:
    """A text file, or standard input for "-". UTF-8, or UTF-16 with its mark, as Windows tools write it."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else user_path(name).read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror}; name a text file") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
