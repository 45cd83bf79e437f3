import json

import anthropic
import pytest

from tests.support.talking import ARGUMENTS, CALLS, HELLO, WEATHER, make_say

TOOLS = [
    {"name": "weather", "input_schema": WEATHER["function"]["parameters"]},
    {"name": "clock", "input_schema": {"type": "object", "properties": {}}},
]
GREEDY = {"extra_body": {"temperature": 0}}


def both_ways(served, messages=HELLO, max_tokens=400, **request):
    request |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    with served.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    return served.anthropic.messages.create(**request), streamed


def test_a_reply_is_the_librarys(served):
    expected = served.llm.generate([{"role": "system", "content": "be brief"}, *HELLO], temperature=0, max_tokens=9)
    length = expected.stats.prompt_tokens
    for reply in both_ways(served, max_tokens=9, system="be brief", **GREEDY):
        usage = reply.usage
        assert ([block.text for block in reply.content], reply.stop_reason) == ([expected.text], "max_tokens")
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, length - 1, 9)
    assert served.anthropic.messages.count_tokens(model="any", messages=HELLO, system="be brief").input_tokens == length
    assert [model.id for model in served.anthropic.models.list()] == ["granite"]


@pytest.mark.parametrize(
    ("said", "ending"), [("", ("", "end_turn", None)), ("the fox naps", ("the", "stop_sequence", " fo"))]
)
def test_how_a_reply_ends(said, ending, served, monkeypatch):
    make_say(monkeypatch, served.llm, said)
    for reply in both_ways(served, stop_sequences=["naps", " fo"]):
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ending


def test_thinking_and_tool_use(servers, monkeypatch):
    make_say(monkeypatch, (served := servers("xml")).llm, f"hm\n</think>\n\nWait.\n\n{CALLS['xml']}")
    request = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    for reply in both_ways(served, **request):
        thought, text, *uses = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("hm", "Wait.", "tool_use")
        assert [(use.name, use.input) for use in uses] == [("weather", ARGUMENTS), ("clock", {})]
    text = served.ask("/v1/messages", {"messages": HELLO, "max_tokens": 400, "stream": True, **request})[1]
    names = [line[7:] for line in text.splitlines() if line.startswith("event: ") and "block_delta" not in line]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [name for name in names if name != "ping"] == ["message_start", *blocks, "message_delta", "message_stop"]


def test_an_agents_history_reaches_the_model(servers, prompts):
    use = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "noon"}]}
    messages = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": ""}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "so?", "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": "It is"},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "a", "b")]
    (served := servers("xml")).anthropic.messages.create(model="any", messages=messages, system=system, max_tokens=1)
    turns = [
        "system\na\n\nb",
        "assistant\nhm<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        "tool\nnoon",
        "user\nso?",
    ]
    opening = "<|im_start|>assistant\n<think>\n\n</think>\n\nIt is"
    assert (
        served.llm.tokenizer.decode(prompts[0])
        == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + opening
    )


def test_a_schema_and_a_forced_tool_bind_a_random_model(servers):
    served, schema = servers("xml"), {"enum": [{"a": 1}, [None]]}
    for reply in both_ways(served, output_config={"format": {"type": "json_schema", "schema": schema}}):
        assert json.loads(reply.content[0].text) in schema["enum"]
    for choice, names in [({"type": "any"}, {"weather", "clock"}), ({"type": "tool", "name": "weather"}, {"weather"})]:
        for reply in both_ways(served, tools=TOOLS, tool_choice=choice):
            (use,) = reply.content
            assert use.name in names and reply.stop_reason == "tool_use"


def test_the_client_raises_its_own_errors(served, monkeypatch):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 3\d{3} tokens > 2048 maximum"):
        both_ways(served, [{"role": "user", "content": "?" * 3000}])
    monkeypatch.setattr(served.llm.engine.speculator, "propose", None)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        both_ways(served, **GREEDY)
