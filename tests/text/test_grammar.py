"""Random weights would say anything, so all the order here is the grammar's. Pydantic judges the results."""

import json
import os
import random
import re
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import strata_triton as st
from strata_triton.kernels.sampling import mask_words
from strata_triton.options import Sampling
from strata_triton.text.matcher import GrammarMatcher
from tests.support.slips import SLIPS
from tests.support.talking import AGENT_TOOLS, ARGUMENTS, CALLS, CLOCK, HELLO, WEATHER, make_say, tool, xml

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
        assert ("<function=" in out.text) == (form == "xml")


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


def calls_of(out):
    return [(call.name, call.arguments) for call in out.tool_calls]


@pytest.mark.parametrize("name", SLIPS)
def test_holding_a_call_leaves_the_model_its_slips(name, talkers, monkeypatch):
    text, expected = SLIPS[name]
    make_say(monkeypatch, llm := talkers("xml"), text)
    out = llm.generate(HELLO, tools=AGENT_TOOLS)
    assert (out.text, (out.reasoning, out.content, calls_of(out))) == (text, expected)


@pytest.mark.parametrize("kind", [Plain, Patterned])
@pytest.mark.parametrize("form", CALLS)
def test_a_call_that_the_model_has_begun_is_held_to_the_names_and_schemas(form, kind, talkers, monkeypatch):
    start = {"json": '<tool_call>\n{"name": "', "xml": "<tool_call>\n<function=", "granite": "<|tool_call|>"}[form]
    make_say(monkeypatch, llm := talkers(form), f"So:\n{start}unknown", ends=False)
    tools = [{"name": "fill", "parameters": kind.model_json_schema()}]
    for seed in range(4):
        out = llm.generate(HELLO, tools=tools, parallel_tool_calls=False, seed=seed, temperature=2, **NO_THINKING)
        (call,) = out.tool_calls
        assert kind.model_validate(call.arguments) and (call.name, out.content) == ("fill", "So:"), out.text


@pytest.mark.parametrize(
    "written", [xml("weather", city="Rome"), xml("weather", city="Rome", days=3, metric=True, wind=1, days_=1)]
)
def test_a_held_call_has_the_required_arguments_and_no_others(written, talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers("xml"), written)
    (call,) = llm.generate(HELLO, tools=[WEATHER], parallel_tool_calls=False, **NO_THINKING).tool_calls
    assert call.arguments["city"] == "Rome" and {"days"} <= call.arguments.keys() <= {"city", "days", "metric"}


def test_drafts_do_not_carry_a_call_past_its_hold(talkers, monkeypatch):
    wrong, options = xml("clocks"), {"tools": [CLOCK], "parallel_tool_calls": False, "seed": 0, **NO_THINKING}
    make_say(monkeypatch, llm := talkers("xml"), f"Now I write it:\n{wrong}")
    messages = [{"role": "user", "content": f"Now I write it:\n{wrong}"}]
    drafted = st.generate(llm.path, messages, device="cpu", precision="exact", draft="ngram", spec=8, **options)
    assert drafted.tokens == llm.generate(messages, **options).tokens
    assert calls_of(drafted) == [("clock", {})] and drafted.stats.accepted > 8


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(talkers):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    out = talkers("json").generate(HELLO, tools=[WEATHER, CLOCK], tool_choice=choice, **NO_THINKING)
    free = talkers("json").generate(HELLO, tools=[WEATHER, CLOCK], max_tokens=0, **NO_THINKING)
    assert calls_of(out) == [("clock", {})] and out.stats.prompt_tokens == free.stats.prompt_tokens


EMAIL = {"type": "string", "pattern": "^(?!\\.)[a-z.]+@[a-z]+\\.[a-z]{2,}$", "maxLength": 30}
UNENFORCEABLE = [
    ("pattern", EMAIL, "kim@example.org"),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1]),
    ("not", {"type": "integer", "not": {"const": 2}}, 1),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}),
    ("$ref", {"$ref": "https://example.org/a.json", "type": "integer"}, 1),
    ("required", {"type": "object", "required": True}, {}),
    ("type", {"type": "int"}, 1),
]
ENFORCEABLE = [
    ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, -5),
    ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 5),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 0.5),
    ({"type": "string", "format": "path", "x-order": 1, "maxLength": 100000}, "a/b"),
    ({"type": "array", "uniqueItems": False, "items": {"$ref": "#/properties/to"}, "maxItems": 10000}, [[], [[]]]),
    ({"type": ["string", "null"], "enum": ["a", None]}, None),
    ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}, ["a"]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
    ({"description": "anything"}, {"a": [1]}),
]


def invitation(form, llm, monkeypatch, schema, value, strict=False, **options):
    """Have the model call a tool in the form that it would be held to, and return the reply's calls."""
    function = tool("invite", ["to"], to=schema)["function"] | {"strict": strict}
    text = f"<tool_call>\n{json.dumps({'name': 'invite', 'arguments': {'to': value}})}\n</tool_call>"
    is_bare = schema.keys() & {"type"} and schema["type"] != "int"
    if form == "xml" and (is_bare or options["tool_choice"] == "auto"):
        text = xml("invite", to=value if isinstance(value, str) else json.dumps(value))
    make_say(monkeypatch, llm, text)
    return calls_of(llm.generate(HELLO, tools=[function, CLOCK], **options, **NO_THINKING))


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("form", ["json", "xml"])
def test_schemas_as_real_tools_write_them_fail_no_request(form, tool_choice, talkers, monkeypatch, caplog):
    cases = [(*case[1:], False) for case in UNENFORCEABLE] + [(*case, True) for case in ENFORCEABLE]
    for schema, value, strict in cases:
        with monkeypatch.context() as patch:
            calls = invitation(form, talkers(form), patch, schema, value, strict, tool_choice=tool_choice)
        assert (calls, caplog.text) == ([("invite", {"to": value})], ""), schema


@pytest.mark.parametrize(("keyword", "schema", "value"), UNENFORCEABLE)
def test_a_refusal_names_the_strict_tool_and_the_keyword(keyword, schema, value, talkers, monkeypatch, caplog):
    llm, named = talkers("json"), f"{keyword!r} at properties.to"
    with pytest.raises(st.StrataError, match=f"'invite'.*{re.escape(named)}"):
        invitation("json", llm, monkeypatch, schema, value, strict=True, tool_choice="required")
    assert invitation("json", llm, monkeypatch, schema, value, strict=True, tool_choice="auto") and named in caplog.text
    with pytest.raises(st.StrataError, match=re.escape(named)):
        llm.stream(HELLO, json_schema={"properties": {"to": schema}})


def test_what_is_passed_over_leaves_the_rest_enforced(talkers, monkeypatch):
    ((_, arguments),) = invitation("xml", talkers("xml"), monkeypatch, EMAIL, "a" * 40, tool_choice="required")
    assert arguments == {"to": "a" * 30}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_matcher_that_fails_in_a_call_that_is_not_strict_lets_it_go_on(tool_choice, talkers, monkeypatch, caplog):
    accept = GrammarMatcher.accept
    monkeypatch.setattr(GrammarMatcher, "accept", lambda matcher, token: accept(matcher, 0))  # it suits no grammar
    calls = invitation("json", talkers("json"), monkeypatch, {"type": "integer"}, 7, tool_choice=tool_choice)
    assert calls == [("invite", {"to": 7})] and "not held" in caplog.text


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


def test_no_schema_of_a_tool_that_is_not_strict_fails_a_request(talkers, caplog):
    llm, rng = talkers("xml"), random.Random(0)
    keys = [
        "type",
        "enum",
        "const",
        "$ref",
        "anyOf",
        "oneOf",
        "allOf",
        "items",
        "prefixItems",
        "properties",
        "required",
    ]
    keys += ["additionalProperties", "patternProperties", "minItems", "maxItems", "minLength", "maxLength", "pattern"]
    keys += ["format", "minimum", "exclusiveMaximum", "multipleOf", "minProperties", "$id", "$defs"]
    values = [
        None,
        True,
        False,
        -1,
        0,
        2,
        1.5,
        10**30,
        "",
        "a/",
        "(",
        "#",
        "#/$defs/Point",
        "#/properties/name",
        "date",
    ]
    values += [
        "string",
        "object",
        "array",
        [],
        ["x"],
        ["string", "array"],
        [{}],
        [False],
        {},
        {"a": False},
        {"a b": {}},
    ]
    for _ in range(int(os.environ.get("FUZZ_SCALE", 1)) * 100):
        schema = Plain.model_json_schema()
        nodes = [
            schema,
            *schema["properties"].values(),
            schema["$defs"]["Point"],
            schema["properties"]["note"]["anyOf"][0],
        ]
        for _ in range(rng.randint(1, 4)):
            rng.choice(nodes)[rng.choice(keys)] = rng.choice(values)
        for choice in ("auto", "required"):
            llm.make_request(HELLO, Sampling(tools=[{"name": "f", "parameters": schema}], tool_choice=choice))
        assert not caplog.text, schema
