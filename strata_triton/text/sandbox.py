"""Jinja's sandbox for chat templates. Run as a script it renders for another process, so it imports none of ours."""

from __future__ import annotations

import contextlib
import datetime
import faulthandler
import functools
import json
import pickle
import sys
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

_MOST_BYTES = 1 << 30
_LONGEST_TEXT = 1 << 26


class _RefusedError(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _RefusedError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the forbidden attribute {attribute!r}")


class _Generation(Extension):
    """Transformers marks the assistant's text with this block, for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own type

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


_EXTENSIONS = (loopcontrols, _Generation)


@functools.lru_cache(maxsize=1)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=_EXTENSIONS)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return sandbox.from_string(source)


def syntax_error(source: str) -> str | None:
    """Say what is wrong with a template's syntax, if anything is. None of it runs."""
    try:
        _Sandbox(extensions=_EXTENSIONS).parse(source)
    except jinja2.TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """ "done" and the text, or else "refused" or "failed" and the reason."""
    try:
        text = _compiled(source).render(variables)
    except _RefusedError as error:
        return "refused", str(error)[:500]
    except MemoryError:
        return "failed", "it takes too much memory"
    except Exception as error:  # a template is a program, and can fail in any way
        return "failed", str(error)[:500]
    return ("done", text) if len(text) <= _LONGEST_TEXT else ("failed", f"it writes {len(text)} characters")


def _serve() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has the limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    while size := int.from_bytes(sys.stdin.buffer.read(8), "little"):
        seconds, source, variables = pickle.loads(sys.stdin.buffer.read(size))
        # This watchdog needs no interpreter lock, so it also ends one endless operation, such as 9 ** 9 ** 9.
        faulthandler.dump_traceback_later(seconds, exit=True)
        outcome, text = render(source, variables)
        faulthandler.cancel_dump_traceback_later()
        data = text.encode(errors="surrogatepass")
        sys.stdout.buffer.write(f"{outcome} {len(data)}\n".encode() + data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
