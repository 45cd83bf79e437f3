"""The `strata-triton` command. Results go to stdout and progress to stderr; a user's mistake is one line and code 2."""

from __future__ import annotations

import io
import logging
import sys
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..support.errors import StrataError
from .autotune import autotune
from .bench import bench
from .chat import chat
from .convert import convert
from .doctor import doctor
from .generate import generate
from .inspect import inspect
from .perplexity import perplexity
from .plan import plan
from .serve import serve

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes twice as long
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (generate, chat, serve, inspect, plan, perplexity, bench, autotune, doctor, convert):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run GGUF mixture-of-experts models on Intel and NVIDIA GPUs, or on the CPU."""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def _fail(message: str) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(2)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal's encoding lacks
    log = logging.getLogger("strata_triton")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    try:
        sys.exit(app(prog_name="strata-triton", standalone_mode=False))
    except StrataError as error:
        _fail(str(error))
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error; where its class lives depends on Typer's version
            raise
        _fail(f"{error.format_message()} See --help.")
