import pytest

from strata_triton.runtime.runner import Runner
from strata_triton.server import jobs as queue
from strata_triton.server import replying
from tests.support.internals import running_job
from tests.support.serving import serving, wait_until
from tests.support.talking import HELLO, Gate

TEXT = "/v1/completions"
ENDLESS = {"temperature": 0, "max_tokens": 1000, "logit_bias": {"5": 100}}


def test_requests_wait_in_order_up_to_the_limit(talkers, monkeypatch, prompts):
    llm, connections = talkers("granite"), []
    with serving(llm, max_queue=32 - llm.parallel + 1) as served:
        gate, jobs = Gate(monkeypatch, Runner, "run"), served.server.app.jobs
        for token in range(33):
            connections.append(served.send(TEXT, {"prompt": [token], "max_tokens": 1, "stream": token % 2 == 0}))
            wait_until(lambda: jobs.running + jobs.waiting == len(connections) and jobs.running)
        gate.wait_for_arrival()
        assert (served.metric("requests_running"), served.metric("requests_waiting")) == (1, 32)
        status, body, headers = served.ask("/v1/messages", {"messages": HELLO, "max_tokens": 1, "stream": True})
        assert (status, body["error"]["type"], headers["Retry-After"]) == (429, "rate_limit_error", "1")
        for gone in (8, 7):
            connections.pop(gone).close()
        wait_until(lambda: jobs.waiting == 30)
        connections.append(served.send(TEXT, {"prompt": [33], "max_tokens": 1}))
        wait_until(lambda: jobs.waiting == 31)
        gate.let_through()
        assert [connection.getresponse().status for connection in connections] == [200] * 32
    assert prompts == [[token] for token in range(34) if token not in (7, 8)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["run", "propose"])
def test_a_client_that_leaves_frees_the_engine_within_a_chunk_or_step(method, stream, served, monkeypatch):
    prompt, jobs = [100 + stream + 2 * len(method)] * 300, served.server.app.jobs
    cancelled, gate = (
        served.metric("requests_total", outcome="cancelled"),
        Gate(monkeypatch, Runner if method == "run" else served.llm.engine.speculator, method),
    )
    connection = served.send(TEXT, {"prompt": prompt, "stream": stream, **ENDLESS})
    gate.wait_for_arrival()
    connection.close()
    wait_until(running_job(served).cancel.is_set)
    gate.let_through()
    wait_until(lambda: served.metric("requests_total", outcome="cancelled") == cancelled + 1)
    assert (gate.calls, jobs.running) == (1, 0)
    again = served.openai.completions.create(model="any", prompt=prompt, max_tokens=1, temperature=0, logprobs=0)
    assert again.usage.prompt_tokens_details.cached_tokens == (299 if method == "propose" else 64)
    expected = served.llm.logits(prompt)[-1].log_softmax(0).max().item()
    assert again.choices[0].logprobs.token_logprobs == pytest.approx([expected], abs=5e-5)


@pytest.mark.parametrize(
    ("path", "sign"), [("/v1/chat/completions", b": keep-alive\n"), ("/v1/messages", b"event: ping\n")]
)
def test_a_long_prompt_sends_keep_alives(path, sign, served, monkeypatch):
    monkeypatch.setattr(replying, "KEEP_ALIVE_SECONDS", 0.02)
    gate = Gate(monkeypatch, Runner, "run")
    response = served.send(path, {"messages": HELLO, "max_tokens": 2, "stream": True}).getresponse()
    for _ in range(3):
        assert sign in iter(response.readline, b"")
    gate.let_through()
    assert response.read().endswith((b"[DONE]\n\n", b'"message_stop"}\n\n'))


def test_tokens_arrive_while_the_reply_goes_on(served, monkeypatch):
    gate = Gate(monkeypatch, served.llm.engine.speculator, "propose")
    with served.openai.completions.create(model="any", prompt=[9], stream=True, **ENDLESS) as stream:
        for _ in range(3):
            assert next(stream).choices[0].text == served.llm.tokenizer.decode([5])
            gate.let_through(1)
    gate.let_through()
    wait_until(lambda: not served.server.app.jobs.running)


def test_a_step_sends_the_tokens_before_it_without_the_timer(served, monkeypatch):
    monkeypatch.setattr(queue, "_BATCH_SECONDS", 0)
    monkeypatch.setattr(queue, "_TIMER_SECONDS", 1000)
    gate, word = Gate(monkeypatch, served.llm.engine.speculator, "propose"), served.llm.tokenizer.decode([5])
    with served.openai.completions.create(model="any", prompt=[9], stream=True, **ENDLESS) as stream:
        for _ in range(2):
            gate.wait_for_arrival()
            wait_until(lambda: running_job(served)._wants_batch)
            gate.let_through(1)
        assert [next(stream).choices[0].text for _ in range(2)] == [word] * 2
    gate.let_through()
    wait_until(lambda: not served.server.app.jobs.running)


def test_shutting_down_answers_every_open_request(talkers, monkeypatch):
    with serving(llm := talkers("granite")) as served:
        gate, jobs = Gate(monkeypatch, llm.engine.speculator, "propose"), served.server.app.jobs
        running = served.send(TEXT, {"prompt": "a", "stream": True, **ENDLESS})
        gate.wait_for_arrival()
        waiting = served.send(TEXT, {"prompt": "a"})
        wait_until(lambda: jobs.waiting)
        served.server.should_exit = True
        assert waiting.getresponse().status == 503
        gate.let_through()
        assert b"shutting down" in running.getresponse().read()
    assert gate.calls == 1
