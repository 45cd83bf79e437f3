"""Several choices in one request, and many requests at once."""

import openai
import pytest

from strata_triton.runtime.request import RequestMaker
from strata_triton.runtime.results import Chunk
from strata_triton.support.errors import NumericalError
from tests.support.talking import HELLO

TEXT = "/v1/completions"


def test_n_choices_take_consecutive_seeds_and_count_their_prompt_once(served):
    create, asked = served.openai.chat.completions.create, {"model": "any", "messages": HELLO, "max_tokens": 9}
    alone = [create(**asked, seed=seed) for seed in (5, 6, 7)]
    expected, whole = [one.choices[0].message.content for one in alone], create(**asked, seed=5, n=3)
    assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(expected))
    assert len(set(expected)) == 3 and whole.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(one.usage.completion_tokens for one in alone)

    *chunks, last = create(**asked, seed=5, n=3, stream=True, stream_options={"include_usage": True})
    parts = [[chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index] for index in range(3)]
    assert ["".join(part.delta.content or "" for part in choice) for choice in parts] == expected
    assert all(choice[0].delta.role and choice[-1].finish_reason for choice in parts)
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_the_choices_of_a_prompt_render_it_once(served, monkeypatch):
    encode, prompts = RequestMaker.encode, []
    monkeypatch.setattr(RequestMaker, "encode", lambda *given: prompts.append(given[1]) or encode(*given))
    reply = served.openai.chat.completions.create(model="any", messages=HELLO, max_tokens=2, n=5)
    assert (len(reply.choices), len(prompts)) == (5, 1)


def test_a_failure_before_the_stream_opens_follows_the_text_made_until_then(served, monkeypatch):
    def submit(request, choice):  # all before the event loop's next turn
        choice.on_chunk(Chunk("so far", [5]))
        choice.on_error(NumericalError("NaN"))

    monkeypatch.setattr(served.llm, "submit", submit)
    texts = []
    with pytest.raises(openai.APIError, match="NumericalError"):
        for chunk in served.openai.completions.create(model="any", prompt="a", n=2, stream=True):
            texts.append(chunk.choices[0].text)
    assert texts == ["so far"] * 2


@pytest.mark.parametrize("prompts", [["the fox", "a dog"], [[5, 6], [7]]])
def test_a_list_of_prompts(prompts, served):
    create, asked = served.openai.completions.create, {"model": "any", "max_tokens": 5, "echo": True}
    alone = [create(**asked, prompt=prompt, seed=seed) for prompt in prompts for seed in (1, 2)]
    whole = create(**asked, prompt=prompts, n=2, seed=1)
    assert [choice.text for choice in whole.choices] == [one.choices[0].text for one in alone]
    assert whole.usage.prompt_tokens == sum(one.usage.prompt_tokens for one in alone[::2])
    texts = [""] * 4
    for chunk in create(**asked, prompt=prompts, n=2, seed=1, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": ["a", 3]}, "a list of either"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": ["a"] * 17, "n": 128}, "the most are 2048"),
        ({"prompt": "a", "n": 0}, "n: "),
        ({"prompt": "a", "n": 2, "best_of": 3}, "best_of must equal n"),
    ],
)
def test_wrong_choices(body, message, served):
    status, answer, _ = served.ask(TEXT, body)
    assert status == 400 and message in answer["error"]["message"]


def test_256_calls_at_once_are_all_answered(served):
    connections = [served.send(TEXT, {"prompt": [3, token], "max_tokens": 3}) for token in range(256)]
    assert [connection.getresponse().status for connection in connections] == [200] * 256
