"""Arguments that several commands take."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from ..options import LoadOptions, Sampling, options_of
from ..support.errors import ArgumentError

ModelName = Annotated[
    str, Argument(help="A GGUF file (any shard), its folder, or hf:owner/repo:quant. Also -m FILE, or -hf REPO:QUANT.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _flag(name: str, kind: Any, default: Any, help: str, *names: str, group: str = "", shown: str) -> inspect.Parameter:
    """`shown` is the default as --help gives it."""
    flag = Option(*names, help=f"{help}  [default: {shown}]", show_default=False, rich_help_panel=group or None)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag])


def _flags_of(table: type[LoadOptions | Sampling]) -> list[inspect.Parameter]:
    """Make a flag of each option in the table that has a help text."""
    flags = []
    for name, entry in options_of(table).items():
        if entry.help:
            default = None if entry.switch or entry.default == () else entry.default
            names = (f"--{name.replace('_', '-')}", *entry.aliases) if entry.aliases else ()
            kind, shown = entry.kind.flag_type | None, entry.unset or value_text(entry.default)
            flags.append(_flag(name, kind, default, entry.help, *names, group=entry.group, shown=shown))
    return flags


def value_text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value in (None, ()) else str(value)


_LOADING_FLAGS = [
    *_flags_of(LoadOptions),
    _flag("mtp", bool, False, "As --draft mtp.", "--mtp", group="Drafts", shown="off"),
]
_SAMPLING_FLAGS = [
    _flag("think", bool | None, None, "Set the template's enable_thinking.", shown="the template's"),
    *_flags_of(Sampling),
    _flag("chat_template_kwargs", str, "{}", "More variables of the template, as JSON.", group="Sampling", shown="{}"),
]


def with_loading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each of `load`'s options, in place of the command's closing `**loading`."""

    @functools.wraps(command)
    def run(*arguments: Any, mtp: bool = False, **flags: Any) -> None:
        if mtp and flags["draft"] in ("ngram", "none"):
            raise ArgumentError(f"--mtp contradicts --draft {flags['draft']}; leave one of them out")
        if mtp and flags["draft"] == "auto":
            flags["draft"] = "mtp"
        if flags["context"] == "0":  # llama.cpp's way to leave it to the model
            flags["context"] = None
        command(*arguments, **flags)

    return _with_flags(run, _LOADING_FLAGS)


def with_some_loading_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Do as `with_loading_flags`, for these options alone."""
    return functools.partial(_with_flags, flags=[flag for flag in _LOADING_FLAGS if flag.name in names])


def _with_flags(command: Callable[..., None], flags: list[inspect.Parameter]) -> Callable[..., None]:
    signature = inspect.signature(command, eval_str=True)
    *others, _ = signature.parameters.values()
    command.__signature__ = signature.replace(parameters=[*others, *flags])  # type: ignore[attr-defined]
    return command


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the sampling flags, in place of the command's `sampling`. It goes inside `with_loading_flags`."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        given = {flag.name: flags.pop(flag.name) for flag in _SAMPLING_FLAGS}
        variables = json_object("--chat-template-kwargs", given.pop("chat_template_kwargs"))
        if (think := given.pop("think")) is not None:
            variables["enable_thinking"] = think
        command(sampling=Sampling(**given, chat_template_kwargs=variables), **flags)

    signature = inspect.signature(command, eval_str=True)
    *others, loading = (parameter for parameter in signature.parameters.values() if parameter.name != "sampling")
    run.__signature__ = signature.replace(parameters=[*others, *_SAMPLING_FLAGS, loading])  # type: ignore[attr-defined]
    return run


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ArgumentError(f"""{flag} must be a JSON object such as '{{"name": 1}}', not {text!r}""")
    return value
