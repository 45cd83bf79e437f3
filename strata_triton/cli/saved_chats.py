"""The files of the chat's /save and /load."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..support.errors import ArgumentError
from ..support.files import read_small, replacing
from ..support.sizes import MIB
from ..text.history import Messages

FORMAT, VERSION = "strata_triton chat", 1
_MOST_BYTES = 64 * MIB


def save(path: Path, messages: Messages) -> None:
    """Write the file whole or not at all. It replaces nothing but an earlier one of its kind."""
    content = {"format": FORMAT, "version": VERSION, "messages": messages}
    try:
        if path.exists() and not _is_ours(path):
            raise ArgumentError(f"{path} exists, and is no saved chat; choose another name")
        with replacing(path.resolve(), mode=0o600) as partial:
            partial.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"cannot write {path}: {_cause(error)}; choose another place") from error


def load(path: Path) -> Messages:
    """Read a saved chat, a list of messages, or a request that has one."""
    try:
        content = _json_of(path)
        if isinstance(content, dict) and content.get("format") == FORMAT and content.get("version") != VERSION:
            raise ValueError(f"it has version {content.get('version')}, and this release reads {VERSION}")
        messages = content.get("messages") if isinstance(content, dict) else content
        if not isinstance(messages, list):
            raise ValueError("it holds no list of messages")
        for index, message in enumerate(messages):
            _check(message, index)
    except (OSError, ValueError, RecursionError) as error:
        raise ArgumentError(f"cannot load {path}: {_cause(error)}; name a file that /save has written") from error
    return messages


def _check(message: Any, index: int) -> None:
    roles = ("user", "assistant") if index else ("system", "user", "assistant")
    if not (isinstance(message, dict) and message.get("role") in roles and isinstance(message.get("content"), str)):
        raise ValueError(f"message {index} is no text of the user or the assistant")


def _json_of(path: Path) -> Any:
    return json.loads(read_small(path, _MOST_BYTES))


def _is_ours(path: Path) -> bool:
    try:
        content = _json_of(path)
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and (content.get("format"), content.get("version")) == (FORMAT, VERSION)


def _cause(error: Exception) -> object:
    return getattr(error, "strerror", None) or error
