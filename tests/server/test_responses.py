"""/v1/responses. The `openai` package's types judge every event and every response."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from strata_triton.server import responses_store
from tests.support.talking import ARGUMENTS, CALLS, CLOCK, HELLO, WEATHER, make_say, xml

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
NO_THINKING = {"reasoning": {"effort": "none"}}


def events_of(served, **request):
    status, text, _ = served.ask("/v1/responses", {"input": "hello", **request, "stream": True})
    assert status == 200, text
    events = [EVENT.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert [line[7:] for line in text.splitlines() if line.startswith("event: ")] == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def both_ways(served, **request):
    events = events_of(served, **request)
    streamed = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        whole = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        assert text == (getattr(item, whole) if whole else item.content[0].text)
    return Response.model_validate(served.ask("/v1/responses", {"input": "hello", **request})[1]), streamed


def turns_in(llm, ids):
    return [turn.removesuffix("<|im_end|>\n") for turn in llm.tokenizer.decode(ids).split("<|im_start|>")[1:-1]]


def test_a_reply_is_the_librarys(served):
    expected = served.llm.generate([{"role": "system", "content": "be brief"}, *HELLO], temperature=0, max_tokens=9)
    length = expected.stats.prompt_tokens
    for reply in both_ways(served, instructions="be brief", temperature=0, max_output_tokens=9, metadata={"a": "b"}):
        assert (reply.output_text, reply.status, reply.metadata) == (expected.text, "incomplete", {"a": "b"})
        assert (reply.incomplete_details.reason, reply.output[0].status) == ("max_output_tokens", "incomplete")
        usage = reply.usage
        assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (length, 9, length + 9)
        assert usage.input_tokens_details.cached_tokens == length - 1


def test_thinking_text_and_calls_are_items_in_their_order(servers, monkeypatch):
    make_say(monkeypatch, (served := servers("xml")).llm, f"hm\n</think>\n\nWait.\n\n{CALLS['xml']}")
    for reply in both_ways(served, tools=[*TOOLS, {"type": "web_search"}]):
        thought, message, *calls = reply.output
        assert (thought.content[0].text, message.content[0].text, reply.status) == ("hm", "Wait.", "completed")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", ARGUMENTS), ("clock", {})]
        assert reply.usage.output_tokens_details.reasoning_tokens == len(served.llm.tokenizer.encode("hm\n</think>"))
    kinds = dict.fromkeys(event.type.removeprefix("response.") for event in events_of(served, tools=TOOLS))
    assert list(kinds) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_text.delta", "output_text.done"),
        *("function_call_arguments.delta", "function_call_arguments.done", "completed"),
    ]
    with served.openai.responses.stream(model="any", input="hello", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "Wait."


@pytest.mark.parametrize("way", ["items", "sealed", "references", "previous"])
def test_a_turn_comes_back_in_any_of_the_ways_that_clients_have(way, servers, monkeypatch, prompts):
    create, llm = (served := servers("xml")).openai.responses.create, served.llm
    make_say(monkeypatch, llm, f"hm\n</think>\n\nWait.\n\n{xml('clock')}")
    sealing = {"include": ["reasoning.encrypted_content"], "store": False} if way == "sealed" else {}
    first = create(model="any", input="hello", instructions="only once", tools=TOOLS, **sealing)
    items = [item.model_dump(exclude_none=True) for item in first.output]
    if way == "sealed":
        del items[0]["content"]
    elif way == "references":
        items = [{"type": "item_reference", "id": item["id"]} for item in items]
    result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "noon"}]
    if way == "previous":
        create(model="any", input=result, previous_response_id=first.id, max_output_tokens=1)
    else:
        create(model="any", input=[*HELLO, *items, *result], max_output_tokens=1)
    assert turns_in(llm, prompts[-1]) == ["user\nhello", f"assistant\nhmWait.{xml('clock')}", "tool\nnoon"]


def test_what_codex_sends(servers, monkeypatch, prompts):
    def group(name, *tools):
        return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}

    def parts(*texts):
        return [{"type": "input_text", "text": text} for text in texts]

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [group("near", *TOOLS), group("far", TOOLS[1]), {"type": "custom", "name": "patch", "format": grammar}]
    history = [
        {"type": "message", "role": "developer", "content": parts("a", "b")},
        {"type": "message", "role": "user", "content": parts("hello")},
        {"type": "reasoning", "summary": [], "encrypted_content": "another server's"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "function_call", "call_id": "1", "name": "clock", "namespace": "far", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "+a"},
        {"type": "function_call_output", "call_id": "1", "output": [*parts("noon"), {"type": "input_image"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "done"},
    ]
    text = '*** Begin\n+"é" \\n 🎉\n*** End'
    said = xml("weather", city="Rome", days=1) + xml("far.clock") + xml("patch", input=text)
    make_say(monkeypatch, (served := servers("xml")).llm, said)
    for reply in both_ways(served, input=history, tools=tools, store=False, prompt_cache_key="a", **NO_THINKING):
        weather, clock, patch = reply.output
        assert [(call.namespace, call.name) for call in (weather, clock)] == [("near", "weather"), ("far", "clock")]
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", text)
        assert served.ask(f"/v1/responses/{reply.id}")[0] == 404
    offered, *turns = turns_in(served.llm, prompts[0])
    names = [tool["function"]["name"] for tool in json.loads(offered.removeprefix("tools\n"))]
    assert names == ["weather", "near.clock", "far.clock", "patch"] and "start: PATCH" in offered
    assert turns == [
        *("system\na\nb", "user\nhello", f"assistant\n{xml('far.clock')}{xml('patch', input='+a')}"),
        *("tool\nnoon\n[An image was left out here, since the model reads text only.]", "tool\ndone"),
    ]


def test_a_format_and_a_forced_tool_bind_a_random_model(served):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    assert isinstance(served.openai.responses.parse(model="any", input="a", text_format=Pet).output_parsed, Pet)
    named = {"type": "function", "name": "clock"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        for reply in both_ways(served, tools=TOOLS, tool_choice=choice):
            assert [(call.name, call.arguments) for call in reply.output] == [("clock", "{}")]


def test_an_empty_reply_has_a_message(served, monkeypatch):
    make_say(monkeypatch, served.llm, "")
    for reply in both_ways(served):
        assert ([item.type for item in reply.output], reply.output_text) == (["message"], "")


@pytest.mark.parametrize(("limit", "value"), [("MOST_RESPONSES", 2), ("MOST_BYTES", 5000)])
def test_the_store_is_bounded_and_keeps_what_is_in_use(limit, value, served, monkeypatch):
    monkeypatch.setattr(responses_store, limit, value)
    responses, request = served.openai.responses, {"model": "any", "input": "a" * 1000, "max_output_tokens": 1}
    first, second = responses.create(**request), responses.create(**request)
    assert responses.retrieve(first.id) == first
    third = responses.create(**request)
    with pytest.raises(openai.BadRequestError, match="send the whole conversation") as refused:
        responses.create(**request, previous_response_id=second.id)
    assert refused.value.code == "previous_response_not_found"
    responses.delete(third.id)
    assert [served.ask(f"/v1/responses/{one.id}")[0] for one in (first, second, third)] == [200, 404, 404]


def test_a_failure_ends_the_stream_with_an_event(served, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(served.llm.engine.speculator, "propose", None)
        last = events_of(served, max_output_tokens=5)[-1]
    assert (last.type, last.response.status, last.response.error.code) == ("response.failed", "failed", "server_error")
