"""The body of /v1/responses, as the chat messages that templates expect."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from ..text.history import text_of_result
from .bodies import Body, Fields, Items, checked, effort_variables, limit_of
from .exchange import Ask
from .messages import Messages, is_agents, one_system_message, text_of
from .refusals import RefusalError
from .responses_store import Item, ResponseStore, unsealed
from .responses_tools import INPUT, Toolset

_REMEDIES = {
    "background": "wait for the response, or stream it",
    "conversation": "use previous_response_id",
    "prompt": "send its text as instructions",
}


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None


class _Reasoning(Fields):
    content: Any = None
    encrypted_content: str = ""
    summary: Any = None

    def text(self) -> str:
        return text_of_result(self.content) or unsealed(self.encrypted_content) or text_of_result(self.summary)


class _Call(Fields):
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: Any = None  # of a custom tool


class _Output(Fields):
    call_id: str = ""
    output: Any = None


class _Reference(Fields):
    id: str


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def json_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.definition is None:
            raise RefusalError(400, "text.format.schema: Field required", "text.format.schema")
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.definition}[self.type]


class _Text(Fields):
    format: _Format = _Format()


class _Effort(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    input: str | Items[dict[str, Any]] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: Items[str] = []
    tools: Items[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=-1)
    reasoning: _Effort = _Effort()
    text: _Text = _Text()
    metadata: dict[str, Any] = {}
    background: bool = False
    conversation: Any = None
    prompt: Any = None

    def items(self, store: ResponseStore) -> list[Item]:
        """Return the earlier responses' items, and then this request's own."""
        items = store.conversation_after(self.previous_response_id) if self.previous_response_id else []
        given = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(given):
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            items.append(store.item(checked(_Reference, item, f"input.{index}").id) if is_reference else item)
        return items

    def ask(self, conversation: list[Item], toolset: Toolset) -> Ask:
        for param, remedy in _REMEDIES.items():
            if getattr(self, param):
                raise RefusalError(400, f"{param} is not supported; {remedy}", param)
        messages: Messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        earlier = len(conversation) - (1 if isinstance(self.input, str) else len(self.input))
        for index, item in enumerate(conversation):
            _add(messages, item, f"input.{index - earlier}", toolset)
        if not messages:
            raise RefusalError(400, "input holds no message; send at least one", "input")
        keywords = self.keywords(effort_variables(self.reasoning.effort)) | {
            "tools": toolset.functions,
            "tool_choice": toolset.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "json_schema": self.text.format.json_schema(),
        }
        if self.max_output_tokens is not None:
            keywords["max_tokens"] = limit_of(self.max_output_tokens)
        return Ask([one_system_message(messages)], keywords, self.stream)

    def echoed(self) -> dict[str, Any]:
        """Return the fields that a response repeats."""
        names = {"instructions", "previous_response_id", "store", "tools", "tool_choice", "metadata", "reasoning"}
        fields = self.model_dump(include=names | {"temperature", "top_p", "max_output_tokens"})
        text = self.text.format
        named = {"name": text.name, "schema": text.definition} if text.type == "json_schema" else {}
        return fields | {
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": {"type": text.type, **named}},
            "truncation": "disabled",
        }


def _add(messages: Messages, item: Item, where: str, toolset: Toolset) -> None:
    """Add an item to the messages. Those of other kinds, such as another server's searches, are passed over."""
    kind = item.get("type") or "message"
    if kind == "message":
        given = checked(_Message, item, where)
        text = text_of(given.content, f"{where}.content", is_agents(given.role, messages))
        if given.role == "assistant":
            turn = _assistants_turn(messages)
            turn["content"] += f"\n{text}" if turn["content"] and text else text
        else:
            messages.append({"role": "user" if given.role == "user" else "system", "content": text})
    elif kind == "reasoning":
        if thought := checked(_Reasoning, item, where).text():
            messages.append({"role": "assistant", "content": "", "reasoning_content": thought})
    elif kind in ("function_call", "custom_tool_call"):
        call = checked(_Call, item, where)
        arguments = call.arguments if kind == "function_call" else {INPUT: call.input}
        function = {"name": toolset.name_of(call.name, call.namespace), "arguments": arguments}
        calls = _assistants_turn(messages).setdefault("tool_calls", [])
        calls.append({"id": call.call_id, "type": "function", "function": function})
    elif kind in ("function_call_output", "custom_tool_call_output"):
        result = checked(_Output, item, where)
        messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text_of_result(result.output)})


def _assistants_turn(messages: Messages) -> dict[str, Any]:
    """A turn's thinking, text and calls are separate items, but one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
