"""What the protocols' messages have in common on their way to the chat template."""

from __future__ import annotations

from typing import Any

from ..text.history import text_of_part, text_of_result
from .exchange import ReplyStart
from .refusals import RefusalError

Messages = list[dict[str, Any]]


def text_of(content: Any, param: str, is_agents: bool = False) -> str:
    """Return the text of a string or a list of parts.

    A picture that the user attaches is refused. What an agent's loop has added comes back with every later request,
    so content that `is_agents` gets a note in its place.
    """
    if is_agents or isinstance(content, str):
        return text_of_result(content)
    if not isinstance(content, list):
        raise RefusalError(400, f"{param} must be a string or a list of text parts", param)
    for part in content:
        if text_of_part(part) is None:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            message = f"{param} has a part of type {str(kind)[:50]!r} and no text; this server reads text only"
            raise RefusalError(400, f"{message}, so leave out images, audio and files", param)
    return text_of_result(content)


def is_agents(role: str, earlier: Messages) -> bool:
    """Return whether a message comes from an agent's loop. Some pass on a tool's picture as the user's next message."""
    before = next((message["role"] for message in reversed(earlier[-8:]) if message["role"] != "user"), None)
    return role in ("assistant", "tool") or (role == "user" and before == "tool")


def one_system_message(messages: Messages) -> Messages:
    """Templates take one at the start, and clients may send several."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in messages[:count])}
    return [merged, *messages[count:]] if count > 1 else messages


def can_be_continued(messages: Messages) -> bool:
    return len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def reply_start_of(message: dict[str, Any]) -> ReplyStart:
    return ReplyStart(message.get("reasoning_content", ""), message["content"])
