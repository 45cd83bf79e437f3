"""Random weights would say anything, so all the order here is the grammar's. Pydantic judges the results."""

import json
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import strata_triton as st
from strata_triton.kernels.sampling import mask_words
from strata_triton.options import Sampling
from tests.support.talking import ARGUMENTS, CALLS, CLOCK, HELLO, WEATHER, make_say

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Strict(pydantic.BaseModel, strict=True, extra="forbid"):
    pass


class Point(Strict):
    x: int = pydantic.Field(ge=-5, le=99)


class Plain(Strict):
    name: str = pydantic.Field(min_length=2, max_length=4)
    colour: Literal["red", "7", 'a "b"']
    note: Annotated[str, pydantic.Field(max_length=3)] | None
    points: list[Point] = pydantic.Field(max_length=2)
    flag: bool = False


class Patterned(Strict):
    code: str = pydantic.Field(pattern="^[a-c]{2}[0-9]$")


@pytest.mark.parametrize("kind", [Plain, Patterned])
@pytest.mark.parametrize("form", CALLS)
def test_replies_and_forced_calls_follow_their_schema(form, kind, talkers):
    llm, schema = talkers(form), kind.model_json_schema()
    for seed in range(3):
        options = {"seed": seed, "temperature": 2, "top_k": 100 * seed, **NO_THINKING}
        out = llm.generate(HELLO, json_schema=schema, **options)
        assert kind.model_validate_json(out.content) and out.finish_reason == "stop"
        out = llm.generate(HELLO, tools=[{"name": "f", "parameters": schema}], tool_choice="required", **options)
        (call,) = out.tool_calls
        assert kind.model_validate(call.arguments) and (call.name, out.content, out.finish_reason) == ("f", "", "stop")
        assert ("<function=" in out.text) == (form == "xml" and kind is Plain)


@pytest.mark.parametrize("form", CALLS)
def test_the_grammar_lets_a_model_think_and_write_its_own_form(form, talkers, monkeypatch):
    calls = CALLS[form].replace("True", "true").replace(': 1984, "days": "3"', ': "1984", "days": 3')
    text = {"json": "<think>\nhm</think>\n\n", "xml": "hm</think>\n\n", "granite": ""}[form] + calls
    make_say(monkeypatch, llm := talkers(form), text)
    for options in ({"tool_choice": "required"}, {"json_schema": {"type": "null"}}):
        out = llm.generate(HELLO, tools=[WEATHER, CLOCK], parallel_tool_calls=True, **options)
        assert (out.text, out.tool_calls) == (text, [st.ToolCall("weather", ARGUMENTS), st.ToolCall("clock", {})])


def test_a_reply_cannot_end_while_it_thinks(talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers("xml"), "hm<|im_end|></think>")
    out = llm.generate(HELLO, json_schema={"const": [1]}, temperature=0)
    assert (json.loads(out.content), out.finish_reason) == ([1], "stop")


def test_drafts_change_no_constrained_reply(talkers):
    llm, schema = talkers("granite"), {"type": "array", "items": {"enum": ["fox", "dog"]}, "minItems": 9, "maxItems": 9}
    options = {"json_schema": schema, "seed": 1, "logprobs": 0}
    drafted = st.generate(llm.path, "a", device="cpu", precision="exact", draft="ngram", **options)
    assert drafted.tokens == llm.generate("a", **options).tokens == [entry.token for entry in drafted.logprobs]
    assert drafted.stats.accepted > 0 and len(json.loads(drafted.text)) == 9


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(talkers):
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}}}
    assert talkers("json").generate(HELLO, tools=[tool], tool_choice="required", **NO_THINKING).tool_calls
    with pytest.raises(st.StrataError, match="uniqueItems"):
        talkers("json").stream(HELLO, tools=[tool | {"strict": True}], tool_choice="required")


@pytest.mark.parametrize("form", ["json", "xml"])
def test_the_look_ahead_gives_the_masks_of_single_steps_and_leaves_no_trace(form, talkers):
    llm, options = talkers(form), Sampling(json_schema={"type": "array", "items": {"type": "null"}, "maxItems": 2})
    text = llm.tokenizer.encode(("<think>" if form == "json" else "") + "h</think>[null, null]")
    ahead, plain = (llm.make_request(HELLO, options).matcher for _ in range(2))
    found, expected = np.full((2, len(text) + 2, mask_words(llm.vocabulary)), -1, np.int32)
    for at, token in enumerate(text):
        assert plain.fill_masks(expected[at:], []) == 1
        plain.accept(token)
    for at, token in enumerate(text):
        assert ahead.fill_masks(found, [*text[at:], token]) == len(text) - at  # the last of the text ends the reply
        assert np.array_equal(found[: len(text) - at], expected[at : len(text)])
        if at == len(text) - 3:
            assert ahead.fill_masks(found, [token, *llm.tokenizer.encode("??")]) == 2
        ahead.accept(token)
    assert ahead.is_complete
