"""The `strata-triton` command. Results go to stdout and progress to stderr; a user's mistake is one line and code 2."""

from __future__ import annotations

import contextlib
import errno
import io
import logging
import os
import sys
from typing import Annotated, NoReturn

import typer

from .. import __version__
from ..support.errors import StrataError
from ..support.quoting import printable
from .autotune import autotune
from .bench import bench
from .chat import chat
from .command import Command
from .convert import convert
from .doctor import doctor
from .generate import generate
from .inspect import inspect
from .perplexity import perplexity
from .plan import plan
from .serve import serve
from .worker import worker

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes twice as long
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (generate, chat, serve, worker, inspect, plan, perplexity, bench, autotune, doctor, convert):
    app.command(cls=Command)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Run GGUF mixture-of-experts models on Intel, NVIDIA and AMD GPUs, or on the CPU."""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def _fail(message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        print("error:", printable(" ".join(message.split())), file=sys.stderr)
    _drop_unwritten()
    sys.exit(2)


def _drop_unwritten() -> None:
    """Python would try again at its exit to write what a stream has refused, and report that with a traceback."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed before the start
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115 - for the life of the process
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal's encoding lacks


def main() -> None:
    _prepare_streams()
    log = logging.getLogger("strata_triton")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    try:
        code = app(prog_name="strata-triton", standalone_mode=False)
        sys.stdout.flush()
    except StrataError as error:
        _fail(str(error))
    except typer.Abort:
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        _drop_unwritten()
        sys.exit(1)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            _fail(f"cannot write {error.filename or 'the output'}: {error.strerror}; make room, or use another disk")
        if not hasattr(error, "format_message"):  # a usage error; where its class lives depends on Typer's version
            raise
        _fail(f"{error.format_message()} See --help.")
    sys.exit(code)
