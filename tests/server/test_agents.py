"""What agents send and models write, over each protocol."""

import json

import pytest

import strata_triton as st
from strata_triton.options import Sampling
from strata_triton.runtime.output import Reply
from tests.server import test_anthropic, test_openai, test_responses
from tests.support.serving import serving
from tests.support.slips import SLIPS
from tests.support.talking import AGENT_TOOLS, HELLO, TEMPLATES, Gate, make_say, xml

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
FUNCTIONS = [tool["function"] for tool in AGENT_TOOLS]
TOOLS = {
    CHAT: AGENT_TOOLS,
    MESSAGES: [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in FUNCTIONS],
    RESPONSES: [{"type": "function", **tool} for tool in FUNCTIONS],
}
NOTE = "[An image was left out here, since the model reads text only.]"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def replies_of(served, most=400):
    """Yield the reasoning, content, calls and ending of a blocking and a streamed reply in each protocol."""
    for reply in test_openai.both_ways(served, tools=TOOLS[CHAT], max_tokens=most):
        message = reply.choices[0].message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
        yield getattr(message, "reasoning_content", ""), message.content or "", calls, reply.choices[0].finish_reason
    for reply in test_responses.both_ways(served, tools=TOOLS[RESPONSES], max_output_tokens=most):
        thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [(item.name, item.arguments) for item in reply.output if item.type == "function_call"]
        yield thought, reply.output_text, calls, reply.status
    for reply in test_anthropic.both_ways(
        served, tools=TOOLS[MESSAGES], max_tokens=most, thinking={"type": "adaptive"}
    ):
        thought, text = ("".join(getattr(block, kind, "") for block in reply.content) for kind in ("thinking", "text"))
        calls = [(block.name, json.dumps(block.input)) for block in reply.content if block.type == "tool_use"]
        yield thought, text, calls, reply.stop_reason


@pytest.mark.parametrize("name", ["a call in unclosed thinking", "no opening tag", "Python literals", "mentions"])
def test_every_protocol_reads_a_slip_alike(name, servers, monkeypatch):
    text, expected = SLIPS[name]
    make_say(monkeypatch, (served := servers("xml")).llm, text)
    for thought, content, calls, ending in replies_of(served):
        assert (thought, content, [(tool, json.loads(arguments)) for tool, arguments in calls]) == expected
        assert ending in ("completed", *(("tool_calls", "tool_use") if calls else ("stop", "end_turn")))


def test_a_reply_that_runs_out_inside_a_call_says_so_and_shows_no_markup(servers, monkeypatch):
    text = f"hm</think>So:\n{xml('write', path='a', text='Dear Kim')}"
    make_say(monkeypatch, (served := servers("xml")).llm, text)
    most, cut = len(served.llm.tokenizer.encode(text.partition(" Kim")[0])), '{"path": "a", "text": "Dear'
    expected = [(cut, "length"), (cut, "incomplete"), ('{"path": "a"}', "max_tokens")]
    replies = [("hm", "So:", [("write", arguments)], ending) for arguments, ending in expected for _ in range(2)]
    assert list(replies_of(served, most)) == replies
    out = served.llm.generate(HELLO, tools=AGENT_TOOLS, max_tokens=most)
    assert (out.content, out.tool_calls, out.finish_reason) == ("So:", [], "length")


@pytest.mark.parametrize("path", TOOLS)
def test_a_calls_name_and_arguments_arrive_while_it_is_being_written(path, servers, monkeypatch):
    text = "</think>" + xml("write", path="a", text="?" * 100)
    make_say(monkeypatch, (served := servers("xml")).llm, text)
    gate = Gate(monkeypatch, Reply, "draw")
    gate.let_through(len(served.llm.tokenizer.encode(text)) - 50)
    body = {"messages": HELLO, "input": "a", "tools": TOOLS[path], "thinking": {"type": "adaptive"}, "max_tokens": 400}
    connection, seen = served.send(path, body | {"stream": True}), ""
    try:
        response = connection.getresponse()
        while "?" not in seen:
            seen += response.readline().decode()
        assert '"name":"write"' in seen.rpartition("in_progress\n")[2]
    finally:
        gate.let_through()
        response.read()
        connection.close()


def prompt_of(served, prompts, path, messages, **more):
    status, body, _ = served.ask(path, {"messages": messages, "max_tokens": 1, **more})
    assert status == 200, body
    return served.llm.tokenizer.decode(prompts[-1])


def after_a_call(result, arguments="{}", *more):
    call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "1", "content": result}
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, answer, *more]


def after_a_use(result, *siblings):
    use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    blocks = [{"type": "tool_result", "tool_use_id": "1", "content": result}, *siblings]
    return [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": blocks}]


def texts(*given):
    return [{"type": "text", "text": text} for text in given]


DOCUMENT = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "words"}}


@pytest.mark.parametrize(
    ("path", "messages", "expected"),
    [
        (CHAT, after_a_call("bad", '{"text": "Dear'), xml("write", invalid_json='{"text": "Dear')),
        (CHAT, after_a_call("bad", "[1]"), xml("write", invalid_json="[1]")),
        (CHAT, after_a_call("bad", [1]), xml("write", invalid_json="[1]")),
        (CHAT, after_a_call("bad", '{"a": NaN}'), xml("write", invalid_json='{"a": NaN}')),
        (CHAT, after_a_call("bad", "[" * 99), "[" * 99),
        (CHAT, after_a_call("ok", "{'a': True}"), xml("write", a=True)),
        (CHAT, after_a_call("ok", ""), xml("write")),
        (CHAT, after_a_call("ok", '{"a": "\\ud83c!"}'), xml("write", a="\ufffd!")),
        (CHAT, after_a_call("3 passed \ud83c... (cut)"), "tool\n3 passed \ufffd... (cut)<"),
        (CHAT, after_a_call(None), "tool\n<"),
        (CHAT, after_a_call({"lines": 3}), 'tool\n{"lines": 3}<'),
        (CHAT, after_a_call([*texts("a"), IMAGE_URL]), f"tool\na\n{NOTE}<"),
        (CHAT, after_a_call("a", "{}", {"role": "user", "content": [IMAGE_URL]}), f"user\n{NOTE}<"),
        (CHAT, [*HELLO, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *HELLO], "\nNo.<"),
        (CHAT, [{"role": "user", "content": texts("first", "second")}], "user\nfirst\nsecond<"),
        (MESSAGES, [{"role": "user", "content": texts("first", "second")}], "user\nfirst\nsecond<"),
        (MESSAGES, [{"role": "user", "content": [DOCUMENT]}], "user\nT\nwords<"),
        (MESSAGES, after_a_use([*texts("a"), IMAGE]), f"tool\na\n{NOTE}<"),
        (MESSAGES, after_a_use([{"type": "tool_reference", "tool_name": "grep"}]), "The tool grep is available."),
        (
            MESSAGES,
            after_a_use([{"type": "search_result", "title": "T", "source": "S", "content": texts("a")}]),
            ")\na",
        ),
        (MESSAGES, after_a_use("a", IMAGE | {"type": "document"}), "user\n[A block of type 'document' was left out"),
        (MESSAGES, [*HELLO, {"role": "assistant", "content": [{"type": "server_tool_use"}]}, *HELLO], "was left out"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_nothing_that_an_agents_loop_adds_ends_the_conversation(path, messages, expected, servers, prompts):
    assert expected in prompt_of(servers("xml"), prompts, path, messages)


def test_the_library_takes_such_a_history_too(talkers):
    rendered = talkers("xml").template.render(after_a_call([*texts("a\ud83c"), IMAGE], '{"a'))
    assert xml("write", invalid_json='{"a') in rendered and f"tool\na\ufffd\n{NOTE}" in rendered


def test_a_history_without_a_users_turn_gets_one_if_the_template_insists(talkers, tmp_path, prompts):
    insists = "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('No user query') }}{% endif %}"
    (path := tmp_path / "template.jinja").write_text(insists + TEMPLATES["xml"])
    history = [{"role": "system", "content": "a"}, {"role": "assistant", "content": "so far"}, *after_a_call("b")[1:]]
    with st.load(talkers("xml").path, device="cpu", chat_template=path) as llm, serving(llm) as served:
        prompt = prompt_of(served, prompts, CHAT, history)
    assert "system\na<|im_end|>\n<|im_start|>user\nContinue.<" in prompt and "tool\nb<" in prompt
    assert "user" not in talkers("xml").template.render(history)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *[(CHAT, {name: 3}) for name in ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget")],
        (CHAT, {"reasoning_budget": 3}),
        (RESPONSES, {"reasoning": {"max_tokens": 3}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 3}}),
    ],
)
def test_each_name_of_the_thinking_budget(path, field, servers, monkeypatch):
    make_say(monkeypatch, (served := servers("xml")).llm, "???!!ok")
    body = json.dumps(served.ask(path, {"messages": HELLO, "input": "a", "max_tokens": 20, **field})[1])
    assert '"???"' in body and '"ok"' in body


def test_llama_servers_spellings(talkers, prompts):
    def said(**fields):
        status, body, _ = served.ask(CHAT, {"messages": HELLO, "enable_thinking": False, **fields})
        assert status == 200, body
        return body["choices"][0]["message"]["content"], body["usage"]["completion_tokens"]

    with serving(llm := talkers("xml"), Sampling(seed=1, max_tokens=8)) as served:
        options = {"chat_template_kwargs": {"enable_thinking": False}, "seed": 1}
        expected = llm.generate(HELLO, repetition_penalty=0.1, max_tokens=12, **options).content
        assert said(repeat_penalty=0.1, n_predict=12) == (expected, 12) != said(n_predict=12)
        assert said() == said() and said(seed=-1) != said(seed=-1)
        schema = {"const": "a" * 50}
        for name in ("max_tokens", "n_predict", "max_completion_tokens"):
            assert said(json_schema=schema, **{name: -1})[0] == json.dumps("a" * 50)
        assert said(response_format={"type": "json_object", "schema": {"const": 1}})[0] == "1"
        ends = [[token, 50] for token in llm.tokenizer.end_tokens]
        assert (said(logit_bias=ends)[1], said(logit_bias=ends, ignore_eos=True)[1]) == (0, 8)
        assert said(logit_bias=[[70, 100]])[0] == llm.tokenizer.decode([70] * 8)


@pytest.mark.parametrize(
    ("last", "ending", "field"),
    [
        ({"content": "It is"}, "<think>\n\n</think>\n\nIt is", "content"),
        ({"content": "It is", "reasoning_content": "hm"}, "<think>\nhm\n</think>\n\nIt is", "content"),
        ({"reasoning_content": "It is"}, "<think>\nIt is", "reasoning_content"),
        ({"content": "<think>It is"}, "<think>It is", "reasoning_content"),
    ],
)
def test_a_final_message_is_continued(last, ending, field, servers, monkeypatch, prompts):
    make_say(monkeypatch, (served := servers("xml")).llm, "?")
    request = {"messages": [*HELLO, {"role": "assistant", **last}], "continue_final_message": True}
    assert served.ask(CHAT, request | {"add_generation_prompt": False})[1]["choices"][0]["message"][field] == "?"
    assert (
        served.llm.tokenizer.decode(prompts[0]) == f"<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n{ending}"
    )


def test_a_known_field_that_is_not_obeyed_is_logged_once(talkers, caplog):
    fields = {"grammar": "root ::= 'a'", "dry_multiplier": 0.8, "mirostat": 0, "typical_p": 1.0, "user": "kim"}
    with serving(talkers("xml")) as served:
        assert [served.ask(TEXT, {"prompt": "a", "max_tokens": 1, **fields})[0] for _ in range(2)] == [200, 200]
    assert [record.args for record in caplog.records] == [("dry_multiplier",), ("grammar",)]


def test_no_tokens_asked_for_caches_the_prompt(served):
    request = {"model": "any", "messages": [{"role": "user", "content": "only to be cached"}]}
    first, second = (served.anthropic.messages.create(**request, max_tokens=most) for most in (0, 1))
    assert (first.content[0].text, first.stop_reason, first.usage.output_tokens) == ("", "max_tokens", 0)
    assert first.usage.input_tokens > 1 == second.usage.input_tokens
