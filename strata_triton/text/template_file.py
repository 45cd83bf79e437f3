"""Read the file that `chat_template` names."""

from __future__ import annotations

import json
import os

from ..support.errors import ArgumentError
from ..support.files import user_path
from .sandbox import syntax_error

_LARGEST = 16 << 20  # a tokenizer_config.json may list many tokens


def read_template(path: str | os.PathLike[str]) -> str:
    """Return a Jinja file's text, or the template in a JSON file such as tokenizer_config.json."""
    try:
        with user_path(path).open(encoding="utf-8-sig") as file:
            source = file.read(_LARGEST + 1)
        if len(source) > _LARGEST:
            raise ValueError(f"it is larger than {_LARGEST >> 20} MiB")
        if os.fspath(path).lower().endswith(".json"):
            source = _template_in(json.loads(source))
        if fault := syntax_error(source) if source.strip() else "it is empty":
            raise ValueError(fault)
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"cannot use {os.fspath(path)[:200]!r} as chat_template ({cause}); name a Jinja file in UTF-8"
        ) from None
    return source


def _template_in(config: object) -> str:
    if not isinstance(config, dict) or not isinstance(source := config.get("chat_template"), str):
        raise ValueError("it has no text under the key 'chat_template'")
    return source
