"""The chat's /set: the sampling flags, changed between two turns."""

from __future__ import annotations

import dataclasses

from ..options import Filters, Sampling, options_of
from ..support.errors import ArgumentError
from .arguments import value_text

_OPTIONS = {name: entry for name, entry in options_of(Sampling).items() if entry.help}
_ALIASES = {alias.lstrip("-").replace("-", "_"): name for name, entry in _OPTIONS.items() for alias in entry.aliases}
_SWITCH = {"on": True, "true": True, "off": False, "false": False}


def listed(sampling: Sampling, filters: Filters) -> str:
    """List the settings as the next reply will have them. `filters` are the model's."""
    values = {name: getattr(sampling, name) for name in _OPTIONS} | vars(filters.overridden_by(sampling))
    think = sampling.chat_template_kwargs.get("enable_thinking", "the template's")
    return "\n".join(f"{name:20}{value_text(value)}" for name, value in (values | {"think": think}).items())


def changed(sampling: Sampling, name: str, text: str) -> Sampling:
    """Return the settings with one replaced. The text "default" unsets it."""
    name = name.lower().lstrip("-").replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in (*_OPTIONS, "think"):
        raise ArgumentError(f"there is no setting {name!r}; /set lists them")
    if not text:
        raise ArgumentError(f"{name} needs a value; write /set {name} VALUE, or /set {name} default")
    if name == "think":
        return _with_thinking(sampling, text.lower())
    convert = _OPTIONS[name].kind.flag_type
    try:
        value = None if text == "default" else convert(text) if convert in (int, float) else text
    except ValueError:
        value = text  # the option's own check says what it should be
    return dataclasses.replace(sampling, **{name: value})  # type: ignore[arg-type]


def _with_thinking(sampling: Sampling, text: str) -> Sampling:
    if text not in (*_SWITCH, "default"):
        raise ArgumentError(f"think must be on, off or default, not {text!r}")
    variables = {name: value for name, value in sampling.chat_template_kwargs.items() if name != "enable_thinking"}
    if text in _SWITCH:
        variables["enable_thinking"] = _SWITCH[text]
    return dataclasses.replace(sampling, chat_template_kwargs=variables)
