"""The body of /v1/messages, as the chat messages that templates expect."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from .bodies import MOST_TOKENS_NAMES, Body, Fields, Items, checked, effort_variables, stops_of
from .exchange import Ask
from .messages import Messages, can_be_continued, is_agents, one_system_message, reply_start_of, text_of

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING = "x-anthropic-billing-header:"  # a client's block that changes with each request, and would defeat reuse


class _Thought(Fields):
    thinking: str


class _Use(Fields):
    id: str
    name: str
    input: Any = None


class _Result(Fields):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | Items[dict[str, Any]]

    def plain(self, index: int, earlier: Messages) -> Iterator[dict[str, Any]]:
        """The results of tools are messages of their own."""
        blocks = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        has_results = self.role == "user" and any(block.get("type") == "tool_result" for block in blocks)
        texts, thoughts, calls, is_automatic = [], [], [], has_results or is_agents(self.role, earlier)
        for number, block in enumerate(blocks):
            where, kind = f"messages.{index}.content.{number}", (self.role, block.get("type"))
            if kind == ("user", "tool_result"):
                result = checked(_Result, block, where)
                text = "Error: " * result.is_error + text_of(result.content, f"{where}.content", is_agents=True)
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
            elif kind == ("assistant", "tool_use"):
                use = checked(_Use, block, where)
                calls.append({"id": use.id, "type": "function", "function": {"name": use.name, "arguments": use.input}})
            elif kind == ("assistant", "thinking"):
                thoughts.append(checked(_Thought, block, where).thinking)
            elif kind != ("assistant", "redacted_thinking"):
                texts.append(text_of([block], where, is_automatic))
        extras = {"reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        if texts or not has_results:
            yield {"role": self.role, "content": "\n".join(texts)} | {
                name: value for name, value in extras.items() if value
            }


class _Tool(Fields):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    def plain(self) -> dict[str, Any]:
        described = {} if self.description is None else {"description": self.description}
        strict = {"strict": True} if self.strict else {}
        return {"name": self.name, **described, "parameters": self.input_schema, **strict}


class _Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Fields):
    type: str


class _Format(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _Output(Fields):
    format: _Format | None = None
    effort: str | None = None


class CountBody(Body):
    messages: Items[_Message] = Field(min_length=1)
    system: Any = ""
    stop_sequences: Items[str] = []
    tools: Items[_Tool] = []
    tool_choice: _Choice = _Choice()
    thinking: _Thinking = _Thinking(type="disabled")
    output_config: _Output = _Output()
    output_format: _Format | None = None
    temperature: float | None = Field(None, ge=0, le=1)

    def ask(self) -> Ask:
        messages, choice = self._messages(), self.tool_choice
        form, parallel = self.output_config.format or self.output_format, choice.disable_parallel_tool_use
        is_begun = can_be_continued(messages) and messages[-1]["content"]
        thinks = self.thinking.type != "disabled" and self.output_config.effort != "none" and not is_begun
        variables = effort_variables(self.output_config.effort if thinks else "none") | {"enable_thinking": thinks}
        keywords = self.keywords(variables) | {
            "stop": stops_of(self.stop_sequences, "stop_sequences"),
            "tools": [tool.plain() for tool in self.tools],
            "tool_choice": _CHOICES.get(choice.type, {"function": {"name": choice.name}}),
            "parallel_tool_calls": None if parallel is None else not parallel,
            "json_schema": form and form.definition,
        }
        start = reply_start_of(messages.pop()) if can_be_continued(messages) else None
        return Ask([messages], keywords, self.stream, start)

    def _messages(self) -> Messages:
        parts = self.system if isinstance(self.system, list) else [{"type": "text", "text": self.system}]
        system = [text for part in parts if (text := text_of([part], "system")) and not text.startswith(_BILLING)]
        messages: Messages = []
        for index, message in enumerate(self.messages):
            messages += list(message.plain(index, messages))
        return one_system_message([{"role": "system", "content": text} for text in system] + messages)


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=-1, validation_alias=MOST_TOKENS_NAMES)
