import json
import random
import socket

import pytest

from strata_triton.server.bodies import LARGEST_BODY
from strata_triton.server.guard import Guard
from strata_triton.server.options import ServerOptions
from tests.support.serving import serving
from tests.support.talking import CLOCK, HELLO, WEATHER

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
GOOD = {"messages": HELLO, "prompt": "a", "max_tokens": 1}


def saying(content, role="user", **more):
    return {"messages": [{"role": role, "content": content, **more}]}


def schema(**definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": definition}}}


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (TEXT, {"prompt": [5] * 2049}, "2049 tokens > 2048"),
        (TEXT, {"prompt": "?" * (2 << 20)}, "at least 131008 tokens > 2048"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": [331]}, "not in the vocabulary"),
        (TEXT, {"prompt": HELLO}, "a list of either"),
        (TEXT, {"prompt": None}, "prompt: Field required"),
        (TEXT, {"suffix": "a"}, "suffix"),
        (CHAT, saying([{"type": "image_url", "image_url": {"url": "data:,"}}]), "leave out images"),
        (CHAT, saying(None), "messages.0.content must be"),
        (CHAT, saying("a", "king"), "messages.0.role"),
        (CHAT, {"continue_final_message": True}, "needs an assistant's message"),
        (CHAT, {"messages": []}, "messages: List should have at least 1"),
        (CHAT, {"temperature": 2.5}, "temperature: Input should be less than or equal to 2"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"top_p": -0.1}, "top_p"),
        (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
        (CHAT, {"repetition_penalty": 0}, "repetition_penalty"),
        (CHAT, {"n": 129}, "less than or equal to 128"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 1}, "needs logprobs"),
        (CHAT, {"logit_bias": {"the": 1}}, "token ids"),
        (CHAT, {"logit_bias": {"331": 1}}, "not in the vocabulary"),
        (CHAT, {"logit_bias": {"1": 101}}, "from -100 to 100"),
        (CHAT, {"stop": ["a"] * 65}, "64 strings"),
        (CHAT, {"tools": [{"type": "custom"}]}, "must be a function"),
        (CHAT, {"tools": [CLOCK, CLOCK]}, "two tools"),
        (CHAT, {"tools": [CLOCK], "tool_choice": WEATHER}, "'weather', which is not offered"),
        (CHAT, {"tool_choice": "required"}, "add it to tools"),
        (CHAT, {"functions": [{}]}, "use tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema: Field required"),
        (CHAT, schema(type="colour"), "cannot be enforced"),
        (CHAT, schema(type="array", uniqueItems=True), "uniqueItems"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "cannot hold 'messages'"),
        (MESSAGES, saying("?" * 2049), "tokens > 2048"),
        (MESSAGES, saying([{"type": "image", "source": {}}]), "leave out images"),
        (MESSAGES, saying([{"type": "tool_use"}], "assistant"), "messages.0.content.0.id: Field required"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, {"temperature": 1.5}, "temperature"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools.0.input_schema"),
        (RESPONSES, {"input": []}, "no message"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "leave out images"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input.0.name: Field required"),
        (RESPONSES, {"input": [{"id": "msg_gone_0"}]}, "send the whole conversation"),
        (RESPONSES, {"previous_response_id": "resp_gone"}, "send the whole conversation"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (RESPONSES, {"tools": [CLOCK]}, "tools.0.name: Field required"),
        (RESPONSES, {"background": True}, "stream it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused_before_any_stream(path, change, message, served):
    for stream in (False, True):
        status, body, _ = served.ask(
            path, ({"input": "a"} if path == RESPONSES else GOOD) | change | {"stream": stream}
        )
        assert (status, body["error"]["type"]) == (400, "invalid_request_error")
        assert message in body["error"]["message"]
        assert set(body) == ({"type", "error"} if path == MESSAGES else {"error"})


def test_bodies_that_are_no_json_or_too_much_of_it(served):
    deep = b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}"
    for data in (b"", b"{", b"\xff\xfe\xfd", b"[1]", b'{"top_p": NaN}', deep, b"[" * 10**6):
        status, body, _ = served.ask(TEXT, data)
        assert status == 400 and "body" in body["error"]["message"]
    assert served.ask(TEXT, GOOD | json.loads(deep.replace(b"[]", b"")))[0] == 200
    announced = served.ask(MESSAGES, b"", {"Content-Length": str(LARGEST_BODY + 1)})  # answered without waiting for it
    assert (announced[0], announced[1]["error"]["type"]) == (413, "request_too_large")
    assert served.ask(TEXT, iter([b" " * LARGEST_BODY, b"{}"]))[0] == 413


def test_unknown_routes(served):
    assert [served.ask(path)[0] for path in ("/v1/embeddings", "/docs", CHAT)] == [404, 404, 405]
    assert served.ask("/v1/messages/batches")[1]["error"]["type"] == "not_found_error"


def test_nothing_that_a_request_names_is_opened(served, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (path.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/schema.json"):
            assert served.ask(CHAT, GOOD | schema(**{"$ref": url}))[0] == 400
            assert served.ask(CHAT, GOOD | saying([{"type": "image_url", "image_url": {"url": url}}]))[0] == 400
            assert served.ask(CHAT, GOOD | {"model": url, "chat_template": url})[1]["model"] == "granite"
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_no_value_in_any_place_makes_a_server_error(servers):
    call = {"id": "1", "function": {"name": "clock", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
    tool = {"name": "weather", "input_schema": WEATHER["function"]["parameters"]}
    seeds = {
        CHAT: saying([{"type": "text", "text": "a"}], "assistant", tool_calls=[call])
        | {"tools": [WEATHER], "tool_choice": {"function": {"name": "weather"}}, "stop": ["a"], "seed": 1, "top_k": 1},
        MESSAGES: saying([use], "assistant") | {"tools": [tool], "tool_choice": {"type": "any"}, "system": "a"},
        RESPONSES: {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
                {"type": "reasoning", "summary": [], "encrypted_content": "strata1:aG0="},
                {"type": "function_call", "call_id": "1", "name": "clock", "namespace": "n", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
            ],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **WEATHER["function"]}]}],
            "tool_choice": {
                "type": "allowed_tools",
                "mode": "auto",
                "tools": [{"type": "function", "name": "weather"}],
            },
        },
        TEXT: {"prompt": [[1]], "logit_bias": [[1, 1]], "echo": True, "logprobs": 1}
        | schema(type="string", maxLength=1),
    }
    values = [None, True, -1, 10**30, 1e300, "", "a", "<|im_end|>", [], [[]], {}, {"type": []}, {"$ref": "#"}]
    rng, statuses = random.Random(0), set()
    for path, seed in list(seeds.items()) * 100:
        node = body = json.loads(json.dumps(seed))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85):
                break
            node = node[key]
        node[key] = rng.choice(values)
        statuses.add(status := servers("xml").ask(path, body | {"max_tokens": 1})[0])
        assert status < 500, body
    assert statuses == {200, 400}


def test_other_origins_and_hosts_are_refused(served):
    def status(**headers):
        return served.ask(TEXT, GOOD, headers)[0]

    for host in (
        "evil.test",
        "localhost.evil.test",
        "127.0.0.1.evil.test:80",
        "192.0.2.1",
        "localhost:80@evil.test",
        "",
    ):
        assert status(Host=host) == 403
    for origin in ("http://evil.test", "http://localhost:1", "null"):
        assert status(Origin=origin) == 403
    assert [status(Host="LOCALHOST:1"), status(Host="[::1]:80"), status(Origin=served.url)] == [200] * 3


def test_a_server_on_the_network_expects_addresses_and_its_own_name():
    guard = Guard(None, ServerOptions(host="0.0.0.0"), is_local=False, open_paths=set())
    assert list(map(guard._expects, ["192.0.2.1:80", socket.gethostname().lower(), "evil.test"])) == [True, True, False]


def test_the_key_and_what_is_allowed(talkers):
    origin = {"Origin": "http://app.test:3000"}
    with serving(talkers("granite"), api_key="key", origins=["http://App.test:3000/"], hosts=["box.test"]) as served:
        for headers in ({}, {"Authorization": "Bearer kéy"}, {"Authorization": "key"}, {"x-api-key": ""}):
            assert [served.ask(path, None, headers)[0] for path in ("/v1/models", "/metrics", "/health")] == [
                401,
                401,
                200,
            ]
        assert served.ask(MESSAGES, GOOD)[1]["error"]["type"] == "authentication_error"
        assert served.openai.models.list().data and served.anthropic.models.list().data
        asking = origin | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
        for status, _, headers in [
            served.ask(TEXT, None, asking, "OPTIONS"),
            served.ask(TEXT, GOOD, origin | {"x-api-key": "key", "Host": "box.test:80"}),
        ]:
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, origin["Origin"])
        assert served.ask(TEXT, GOOD, {"x-api-key": "key", "Origin": "http://app.test"})[0] == 403
