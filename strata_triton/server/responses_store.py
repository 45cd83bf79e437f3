"""The latest responses, which a request may go on from. They are kept in memory alone."""

from __future__ import annotations

import base64
import json
from collections import OrderedDict
from typing import Any

from ..text.literals import json_text
from .refusals import RefusalError

Item = dict[str, Any]

MOST_RESPONSES, MOST_BYTES = 4096, 256 << 20
_SEAL = "strata1:"  # the version of `sealed`'s format


def sealed(thought: str) -> str:
    """Return thinking as `encrypted_content`, which is all that some clients send back. It is merely encoded."""
    return _SEAL + base64.b64encode(thought.encode()).decode()


def unsealed(content: str) -> str:
    """Another server's content cannot be read, and gives no text."""
    try:
        return base64.b64decode(content.removeprefix(_SEAL)).decode() if content.startswith(_SEAL) else ""
    except ValueError:
        return ""


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id names its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _encoded(value: Any) -> bytes:
    return json_text(value).encode()


class ResponseStore:
    """Each response is kept with its whole conversation, as JSON. The least recently used ones go first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[bytes, bytes]] = OrderedDict()  # apart, as an item needs only the first
        self._bytes = 0

    def keep(self, response: dict[str, Any], conversation: list[Item]) -> None:
        self._kept[response["id"]] = kept = _encoded(response), _encoded(conversation)
        self._bytes += sum(map(len, kept))
        while len(self._kept) > MOST_RESPONSES or self._bytes > MOST_BYTES:
            self.delete(next(iter(self._kept)))

    def _find(self, response_id: str, param: str | None) -> tuple[bytes, bytes]:
        if response_id not in self._kept:
            raise RefusalError(
                400 if param else 404,
                f"the response {response_id[:100]!r} was not stored, or is no longer; send the whole conversation",
                param,
                "previous_response_not_found" if param else None,
            )
        self._kept.move_to_end(response_id)
        return self._kept[response_id]

    def response(self, response_id: str, param: str | None = None) -> dict[str, Any]:
        return dict(json.loads(self._find(response_id, param)[0]))

    def delete(self, response_id: str) -> None:
        self._bytes -= sum(map(len, self._find(response_id, None)))
        del self._kept[response_id]

    def conversation_after(self, response_id: str) -> list[Item]:
        response, conversation = map(json.loads, self._find(response_id, "previous_response_id"))
        return [*conversation, *response["output"]]

    def item(self, reference: str) -> Item:
        _, _, rest = reference.partition("_")
        for item in self.response(f"resp_{rest.partition('_')[0]}", "input")["output"]:
            if item["id"] == reference:
                return dict(item)
        raise RefusalError(400, f"there is no item {reference[:100]!r}; send the item itself", "input")
