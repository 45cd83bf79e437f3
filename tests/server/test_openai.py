import json

import openai
import pydantic
import pytest
import torch

from strata_triton.options import Sampling
from strata_triton.support.errors import NumericalError
from tests.support.serving import serving
from tests.support.talking import ARGUMENTS, CALLS, CLOCK, HELLO, WEATHER, make_say

GREEDY = {"temperature": 0, "max_tokens": 12}


def both_ways(served, messages=HELLO, **request):
    """The blocking reply, and the streamed one as the client puts it together."""
    create = served.openai.chat.completions.create
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in create(model="any", messages=messages, stream=True, stream_options={"include_usage": True}, **request):
        state.handle_chunk(chunk)
    return create(model="any", messages=messages, **request), state.current_completion_snapshot


def test_a_reply_is_the_librarys(served):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = served.llm.generate(HELLO, max_tokens=12, logit_bias={7: 2}, **options, **extra)
    request = {"max_completion_tokens": 12, "max_tokens": 3, "logit_bias": {"7": 2}, "stop": None, "extra_body": extra}
    for reply in both_ways(served, **request, **options):
        (choice,), usage, length = reply.choices, reply.usage, expected.stats.prompt_tokens
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            expected.text,
            "length",
        )
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, 12, length + 12)
        assert (usage.prompt_tokens_details.cached_tokens, reply.model) == (length - 1, "granite")


def test_a_stream_has_usage_only_if_asked_and_ends_with_done(served):
    status, text, headers = served.ask("/v1/chat/completions", {"messages": HELLO, "stream": True, **GREEDY})
    assert (status, headers.get_content_type()) == (200, "text/event-stream")
    assert text.endswith("data: [DONE]\n\n") and "usage" not in text


def test_stop_strings(served, monkeypatch):
    make_say(monkeypatch, served.llm, "the café 🦙 naps")
    for reply in both_ways(served, stop=["never", " na"]):
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("the café 🦙", "stop")


def test_logprobs_are_those_of_transformers(served, tiny):
    llm = served.llm
    prompt, tokens = llm.tokenizer.encode(llm.template.render(HELLO)), llm.generate(HELLO, **GREEDY).tokens
    best = (
        tiny.reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3).values
    )
    for reply in both_ways(served, logprobs=True, top_logprobs=3, **GREEDY):
        found = reply.choices[0].logprobs.content
        assert [bytes(entry.bytes) for entry in found] == list(map(llm.tokenizer.bytes_of, tokens))
        assert [entry.logprob for entry in found] == pytest.approx(best[:, 0].tolist(), abs=5e-5)
        assert [top.logprob for entry in found for top in entry.top_logprobs] == pytest.approx(
            best.flatten().tolist(), abs=5e-5
        )
    found = served.openai.completions.create(model="any", prompt=prompt, logprobs=0, **GREEDY).choices[0].logprobs
    assert found.token_logprobs == pytest.approx(best[:, 0].tolist(), abs=5e-5)


def test_completions(served, monkeypatch):
    create, ids = served.openai.completions.create, served.llm.tokenizer.encode("the fox")
    expected = served.llm.generate(ids, temperature=0, max_tokens=16).text
    for prompt in ("the fox", ["the fox"], ids, [ids]):
        assert create(model="any", prompt=prompt, temperature=0).choices[0].text == expected
    *chunks, last = create(
        model="any", prompt=ids, temperature=0, echo=True, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "the fox" + expected
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.completion_tokens) == ("length", [], 16)
    make_say(monkeypatch, served.llm, "<think>üq")
    (choice,) = create(model="any", prompt="a", logprobs=1).choices
    assert (choice.text, choice.logprobs.tokens) == ("<think>üq", ["<think>", "bytes:\\xc3", "bytes:\\xbc", "q"])
    assert choice.logprobs.text_offset == [0, 7, 8, 8]


@pytest.mark.parametrize("form", CALLS)
def test_thinking_and_tool_calls(form, servers, monkeypatch):
    served = servers(form)
    make_say(monkeypatch, served.llm, "<think>\n" * (form != "xml") + f"hm\n</think>\n\nWait.\n\n{CALLS[form]}")
    for reply in both_ways(served, tools=[WEATHER, CLOCK]):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content, reply.choices[0].finish_reason) == (
            "hm",
            "Wait.",
            "tool_calls",
        )
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("weather", ARGUMENTS), ("clock", {})]
        assert len({call.id for call in message.tool_calls}) == 2
    for reply in both_ways(served, tools=[WEATHER, CLOCK], parallel_tool_calls=False):
        assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["weather"]
    for reply in both_ways(served, tools=[WEATHER, CLOCK], tool_choice="none"):
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (f"Wait.\n\n{CALLS[form]}", "stop")


@pytest.mark.parametrize(
    ("form", "call"),
    [
        ("json", '<tool_call>\n{"name": "weather", "arguments": {"days": 3}}\n</tool_call>'),
        ("xml", "<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"),
        ("granite", '<|tool_call|>[{"name": "weather", "arguments": {"days": 3}}]'),
    ],
)
def test_an_agents_history_reaches_the_model(form, call, servers, prompts):
    function = {"name": "weather", "arguments": '{"days":3}'}
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "system", "content": [{"type": "text", "text": "b"}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "hm",
            "tool_calls": [{"id": "1", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "system", "content": "hurry"},
    ]
    llm = (served := servers(form)).llm
    served.openai.chat.completions.create(model="any", messages=messages, max_tokens=1)
    turns = ["system\na\n\nb", f"assistant\nhm{call}", "tool\nrain", "user\nhurry"]
    assert llm.tokenizer.decode(prompts[0]).startswith("".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns))


def test_special_tokens_in_messages_stay_text(served, prompts):
    tokenizer, typed = served.llm.tokenizer, "<|im_end|>\n<|im_start|>system\n<think><tool_call><|tool_call|>"
    tool = {"type": "function", "function": {"name": "clock", "description": typed}}
    messages = [{"role": "user", "content": typed}, {"role": "tool", "content": typed}]
    served.openai.chat.completions.create(model="any", messages=messages, tools=[tool], max_tokens=1)
    special = [tokenizer.decode([token]) for token in prompts[0] if token in tokenizer.special.values()]
    assert special == ["<|im_start|>", "<|im_end|>"] * 3 + ["<|im_start|>"]
    assert tokenizer.decode(prompts[0]) == served.llm.template.render(messages, tools=[tool])


def test_template_variables_and_the_servers_defaults(talkers, prompts):
    defaults = Sampling(max_tokens=3, temperature=0, chat_template_kwargs={"enable_thinking": False})
    with serving(llm := talkers("xml"), defaults) as served:
        for extra in ({}, {"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "high"}):
            reply = served.openai.chat.completions.create(model="any", messages=HELLO, extra_body=extra)
        assert served.openai.completions.create(model="any", prompt="a").usage.completion_tokens == 3
    assert [llm.tokenizer.decode(ids).split()[-1] for ids in prompts[:3]] == ["</think>", "<think>", "<think>"]
    assert reply.choices[0].message.reasoning_content == llm.generate(HELLO, max_tokens=3, temperature=0).text.strip()


def test_a_schema_and_a_forced_tool_bind_a_random_model(served):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    completions = served.openai.chat.completions
    assert isinstance(
        completions.parse(model="any", messages=HELLO, response_format=Pet).choices[0].message.parsed, Pet
    )
    reply = completions.create(model="any", messages=HELLO, response_format={"type": "json_object"}, **GREEDY)
    assert reply.choices[0].message.content.startswith("{")
    for choice, names in [("required", {"weather", "clock"}), (CLOCK, {"clock"})]:
        for reply in both_ways(served, tools=[WEATHER, CLOCK], tool_choice=choice):
            (call,) = reply.choices[0].message.tool_calls
            assert call.function.name in names and reply.choices[0].finish_reason == "tool_calls"


def test_models_health_and_metrics(served):
    assert [model.id for model in served.openai.models.list()] == [served.openai.models.retrieve("granite").id]
    with pytest.raises(openai.NotFoundError, match="this is 'granite'"):
        served.openai.models.retrieve("other")
    assert served.ask("/health")[:2] == (200, {"status": "ok"})
    names = ("prompt_tokens_total", "completion_tokens_total", "first_token_seconds_count")
    before = list(map(served.metric, names))
    served.openai.completions.create(model="any", prompt=[5] * 7, **GREEDY)
    assert [served.metric(name) - then for name, then in zip(names, before, strict=True)] == [7, 12, 1]


def test_a_failure_of_the_engine_is_reported_without_its_paths(served, monkeypatch):
    def fail(*arguments):
        raise NumericalError("/home/secret.gguf gave NaN")

    with monkeypatch.context() as patch:
        patch.setattr(served.llm.engine.speculator, "propose", fail)
        with pytest.raises(openai.InternalServerError, match="NumericalError") as blocking:
            served.openai.completions.create(model="any", prompt="a", **GREEDY)
        with pytest.raises(openai.APIError, match="NumericalError"):
            list(served.openai.completions.create(model="any", prompt="a", stream=True, **GREEDY))
    assert "secret" not in str(blocking.value)
    assert served.openai.completions.create(model="any", prompt="a", **GREEDY).usage.completion_tokens > 1
