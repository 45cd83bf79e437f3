"""Any form of prompt as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ArgumentError
from .chat import ChatTemplate, Message
from .tokenizer import Tokenizer, check_ids

Prompt = str | Sequence[int] | Sequence[Message]


def prompt_ids(
    prompt: Any, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, arguments: Mapping[str, Any]
) -> list[int]:
    if isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
        prompt = template.render(prompt, arguments)
    elif arguments:
        raise ArgumentError("text and token ids use no chat template; pass messages, or no chat_template_kwargs")
    if isinstance(prompt, str):
        return tokenizer.with_bos(tokenizer.encode(prompt))
    if isinstance(prompt, Sequence) or hasattr(prompt, "tolist"):
        return check_ids(prompt, vocabulary)
    raise ArgumentError(f"a prompt must be text, token ids or a list of chat messages, not {type(prompt).__name__}")
