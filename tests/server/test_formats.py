"""A model of each family thinks, calls and answers, through the library and the three protocols."""

import json

import pytest

import strata_triton as st
from tests.support.reply_formats import FAMILIES
from tests.support.talking import ARGUMENTS, CLOCK, HELLO, WEATHER, make_say

CHAT = "/v1/chat/completions"
each_family = pytest.mark.parametrize("name", FAMILIES)


@each_family
def test_a_turn_goes_on_after_its_thinking_and_ends_with_its_own_token(name, talkers, monkeypatch):
    family = FAMILIES[name]
    text = family.thought("a final word") + family.answer.format("the assistant's final word")
    make_say(monkeypatch, llm := talkers(name), text + family.end + "more")
    out = llm.generate(HELLO)
    assert (out.text, out.reasoning, out.content) == (text, "a final word", "the assistant's final word")
    assert 0 <= out.stats.reasoning_tokens - len(llm.tokenizer.encode("a final word")) <= 3  # its tags
    out = llm.generate(HELLO, stop=["final", "analysis", "thought"])
    assert (out.reasoning, out.content, out.finish_reason) == ("a final word", "the assistant's ", "stop")


@each_family
def test_the_thinking_ends_at_its_budget(name, talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers(name), FAMILIES[name].opened + "?" * 60)
    out = llm.generate(HELLO, thinking_budget=4)
    assert out.reasoning in ("???", "????") and set(out.content) == {"?"}
    out = llm.generate(HELLO, thinking_budget=4, json_schema={"const": [1]}, seed=0)
    assert out.reasoning in ("???", "????") and json.loads(out.content) == [1]
    out = llm.generate(HELLO, thinking_budget=0, tools=[CLOCK], tool_choice="required", seed=0)
    assert (out.reasoning, out.tool_calls) == ("", [st.ToolCall("clock", {})])


@each_family
def test_a_call_that_the_model_has_begun_is_held_to_the_names_and_schemas(name, talkers, monkeypatch):
    family = FAMILIES[name]
    wrong = "functions.unknown" if name == "harmony" else "unknown"
    make_say(monkeypatch, llm := talkers(name), family.thought("hm") + family.call_start + wrong, ends=False)
    for seed in range(2):
        out = llm.generate(HELLO, tools=[WEATHER], parallel_tool_calls=False, seed=seed, temperature=2)
        (call,) = out.tool_calls
        assert (call.name, out.content) == ("weather", "") and len(call.arguments["city"]) <= 6, out.text
        assert call.arguments["days"] in range(1, 10) and call.arguments.keys() <= ARGUMENTS.keys()


@each_family
def test_each_protocol_streams_a_call_and_takes_it_back(name, servers, monkeypatch, prompts):
    family, served = FAMILIES[name], servers(name)
    make_say(monkeypatch, served.llm, family.thought("hmm") + family.weather + family.end)

    with served.openai.chat.completions.stream(model="any", messages=HELLO, tools=[WEATHER]) as stream:
        choice = stream.until_done().current_completion_snapshot.choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.finish_reason) == ("hmm", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
    history = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "rainy"}]
    served.openai.chat.completions.create(model="any", messages=history, tools=[WEATHER], max_tokens=1)

    request = {"model": "any", "tools": [{"type": "function", **WEATHER["function"]}]}
    first = served.openai.responses.create(input="hello", **request)
    thought, call = first.output
    assert (thought.content[0].text, json.loads(call.arguments)) == ("hmm", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    served.openai.responses.create(input=[result], previous_response_id=first.id, max_output_tokens=1, **request)

    tools = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
    request = {"model": "any", "tools": tools, "thinking": {"type": "adaptive"}}
    with served.anthropic.messages.stream(messages=HELLO, max_tokens=500, **request) as stream:
        thought, use = stream.get_final_message().content
    assert (thought.thinking, use.name, use.input) == ("hmm", "weather", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rainy"}
    history = [*HELLO, {"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result]}]
    served.anthropic.messages.create(messages=history, max_tokens=1, **request)

    assert prompts[1] == prompts[3] == prompts[5]
    prompt = served.llm.tokenizer.decode(prompts[1])
    assert 0 < prompt.index("hmm") < prompt.index("1984") < prompt.index("rainy")


@each_family
def test_a_final_message_is_continued(name, servers, monkeypatch, prompts):
    family, served = FAMILIES[name], servers(name)
    make_say(monkeypatch, served.llm, "?")
    for last, field in (({"reasoning_content": "hm"}, "reasoning_content"), ({"content": "It is"}, "content")):
        request = {"messages": [*HELLO, {"role": "assistant", **last}], "continue_final_message": True}
        assert served.ask(CHAT, request)[1]["choices"][0]["message"][field] == "?"
    prompt = served.llm.template.render(HELLO)
    closed = family.closed if not family.opened else ""
    expected = [prompt + family.opened.lstrip() + "hm", prompt + closed + family.answer.split("{}")[0] + "It is"]
    assert prompts == list(map(served.llm.tokenizer.encode, expected))


@pytest.mark.parametrize("name", ["harmony", "gemma"])
def test_drafts_carry_no_reply_past_its_budget_or_a_calls_hold(name, talkers, monkeypatch):
    family = FAMILIES[name]
    text = family.thought("????") + family.weather.replace("1984", "far too long")
    make_say(monkeypatch, llm := talkers(name), text)
    messages = [{"role": "user", "content": text}]
    for options in ({"tools": [WEATHER], "parallel_tool_calls": False}, {"thinking_budget": 2, "max_tokens": 40}):
        drafted = st.generate(llm.path, messages, device="cpu", precision="exact", draft="ngram", seed=0, **options)
        assert drafted.tokens == llm.generate(messages, seed=0, **options).tokens
        assert drafted.stats.accepted and not drafted.text.startswith(text)


def test_a_begun_reply_cannot_be_forced_to_call(servers):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    request = {"messages": [*HELLO, {"role": "assistant", "content": "So"}], "continue_final_message": True}
    status, body, _ = servers("glm").ask(CHAT, request | {"tools": [CLOCK], "tool_choice": choice})
    assert status == 400 and "begun for the model" in body["error"]["message"]


def test_a_model_that_thinks_again_after_its_budget_is_made_to_answer(talkers, monkeypatch):
    family = FAMILIES["harmony"]
    make_say(monkeypatch, llm := talkers("harmony"), family.thought("??") + family.opened + "?" * 60)
    out = llm.generate(HELLO, tools=[CLOCK], thinking_budget=2)
    assert out.text.startswith(family.thought("??") + family.thought("") + family.answer.format("?"))


@pytest.mark.parametrize(("given", "shown"), [(None, "0.9"), ("none", "none"), ("high", "high"), ("max", "max")])
def test_each_protocols_effort_reaches_the_template(given, shown, servers, prompts):
    served, thinking = servers("inkling"), {"thinking": {"type": "adaptive"}, "output_config": {"effort": given}}
    served.ask(CHAT, {"messages": HELLO, "max_tokens": 1, "reasoning_effort": given})
    served.ask("/v1/responses", {"input": "hello", "max_output_tokens": 1, "reasoning": {"effort": given}})
    served.ask("/v1/messages", {"messages": HELLO, "max_tokens": 1, **thinking})
    assert [served.llm.tokenizer.decode(ids).split("<|")[1] for ids in prompts] == [
        f"message_system|>effort {shown}"
    ] * 3
