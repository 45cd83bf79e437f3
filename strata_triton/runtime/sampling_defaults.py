"""The sampling that a model's makers recommend, from the file's `general.sampling.*` keys."""

from __future__ import annotations

import logging

from ..modelfile.metadata import Metadata
from ..options import Filters, Sampling, options_of
from ..support.errors import ArgumentError

_log = logging.getLogger(__name__)

_PREFIX = "general.sampling."
_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_KEYS |= {"repetition_penalty": "penalty_repeat"}
_UNSUPPORTED = ("mirostat", "xtc_probability")  # 0 switches each off


def filters_of(metadata: Metadata) -> Filters:
    """A value that makes no sense is passed over with a warning, since the model runs well without it."""
    found = {}
    for name, key in _KEYS.items():
        if (value := metadata.values.get(_PREFIX + key)) is None:
            continue
        if isinstance(value, float):
            value = float(f"{value:.6g}")  # as it was before float32 rounded it
        elif name == "top_k" and isinstance(value, int):
            value = max(value, 0)  # to llama.cpp, -1 keeps all too
        try:
            found[name] = options_of(Sampling)[name].kind.check(_PREFIX + key, value)
        except ArgumentError as error:
            _log.warning("the file's %.200s, so it is passed over", error)
    for key in _UNSUPPORTED:
        if isinstance(value := metadata.values.get(_PREFIX + key), int | float) and value:
            _log.warning("the file's %s%s is not supported, so it is passed over", _PREFIX, key)
    return Filters(**found)
