"""What the server tells of its work: the log's line, a prompt's progress, and the monitor's data."""

import base64
import json
import logging
import re

import pytest

from strata_triton.runtime.runner import Runner
from tests.support.serving import serving, wait_until
from tests.support.talking import HELLO, Gate, make_say

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, {"messages": HELLO}, r"\[stop\] .* reply: 3 tokens, [\d.]+/s.*; [\d.]+ s, first token after [\d.]+ s"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2, "stream": True}, r"\[length\] .* reply: 2 tokens, .*"),
        ("/v1/completions", {"prompt": [1, 2], "n": 3}, r".*: prompt: 6 tokens.* reply: 9 tokens, .*; 3 choices; .*"),
        (CHAT, {"messages": HELLO, "logit_bias": {"999": 1}}, r"\[400\] POST .* not in the vocabulary.*"),
    ],
)
def test_a_request_has_one_line_in_the_log(path, body, expected, served, monkeypatch, caplog):
    make_say(monkeypatch, served.llm, "yes")
    with caplog.at_level(logging.INFO, "strata_triton.server"):
        served.ask(path, body)
        wait_until(lambda: caplog.messages)
        served.ask("/health")
    (line,) = caplog.messages
    assert re.fullmatch(expected, line) and path in line


def test_a_stream_may_report_the_prompts_progress_and_its_speeds(served):
    body = {"messages": [{"role": "user", "content": "progress " * 25}], "stream": True, "max_tokens": 3}

    def events(**fields):
        text = served.ask(CHAT, body | {"ignore_eos": True} | fields)[1]
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]

    *first, last = events(return_progress=True)
    progress = [event["prompt_progress"] for event in first if "prompt_progress" in event]
    read, timings = [entry["processed"] for entry in progress], last["timings"]
    assert read == sorted(read) and read[-1] == progress[0]["total"] == timings["cache_n"] + timings["prompt_n"] > 128
    assert timings["predicted_n"] == 3 and min(timings["prompt_per_second"], timings["predicted_per_second"]) > 0
    assert not any(event.keys() & {"prompt_progress", "timings"} for event in events())


def test_the_monitor_answers_while_the_model_is_busy_and_holds_no_text(served, monkeypatch):
    gate, parallel = Gate(monkeypatch, Runner, "run"), served.llm.parallel
    connections = [served.send("/v1/completions", {"prompt": "a secret", "max_tokens": 2})]
    try:
        gate.wait_for_arrival()
        connections += [served.send("/v1/completions", {"prompt": "x", "max_tokens": 2}) for _ in range(2)]
        wait_until(lambda: served.server.app.jobs.waiting == 2)
        data = served.ask("/page/monitor")[1]
    finally:
        gate.let_through()
        assert [connection.getresponse().status for connection in connections] == [200] * len(connections)
    assert (data["running"], data["waiting"]) == (1, 2) and "secret" not in json.dumps(data)
    assert [row["state"] for row in data["requests"]] == ["reading", "waiting", "waiting"]
    assert 0 < data["kv"]["bytes"] < data["kv"]["limit"] and f"up to {parallel} requests" in data["load"]["context"]
    experts = served.ask("/page/monitor")[1]["experts"]
    assert base64.b64decode(experts["tiers"]) == bytes([experts["tier_names"].index("ram")] * 10)
    shares = [(heat / experts["even_heat"]) ** 2 for heat in base64.b64decode(experts["heats"])]
    assert sum(shares[:5]) == pytest.approx(5, rel=0.1)


def test_the_pages_files_need_no_key_but_its_data_does(talkers):
    with serving(talkers("granite"), api_key="key", alias="my/model") as served:
        status, text, headers = served.ask("/")
        assert (status, headers.get_content_type()) == (200, "text/html")
        assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
        assert "my/model" not in text and served.ask("/page/main.js")[2].get_content_type() == "text/javascript"
        for path in ("/page/monitor", "/props", "/page/", "/page/../app.py", "/page/absent.js"):
            assert served.ask(path)[0] == 401, path
        assert served.ask("/", headers={"Host": "other.example"})[0] == 403
        proxied = {"x-api-key": "key", "Origin": f"https://127.0.0.1:{served.port}"}
        assert served.ask("/page/monitor", headers=proxied)[0] == 200
        assert served.openai.models.retrieve("my/model").id == "my/model"
