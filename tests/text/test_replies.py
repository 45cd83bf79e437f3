import itertools
import random
import sys

import pytest

import strata_triton as st
from tests.support.talking import ARGUMENTS, CALLS, CLOCK, WEATHER

TOOLS = [WEATHER, CLOCK]
TICK = '<tool_call>{"name": "clock"}</tool_call>'
BOTH = [("weather", ARGUMENTS), ("clock", {})]


def parsed(pieces, tools=TOOLS, thinking=False):
    parser = st.ReplyParser(tools, thinking)
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def xml(**arguments):
    body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=weather>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(f"<think>\na b\n</think>\n\nSo:\n{calls}\n", ("a b", "So:", BOTH)) for calls in CALLS.values()],
        ("\n<think>cut off </thi", ("cut off </thi", "", [])),
        (f"<think>maybe {TICK}</think>no", (f"maybe {TICK}", "no", [])),
        (f"before\n{TICK}\nafter", ("", "before\nafter", [("clock", {})])),
        (f"the <tool_call> tag: {TICK}", ("", "the <tool_call> tag:", [("clock", {})])),
        ('<tool_call>[{"name": "clock", "arguments": "{}"}] done', ("", "done", [("clock", {})])),
        (f'<tool_call>{{"name": "clock"}}\n{TICK}', ("", "", [("clock", {})] * 2)),
        (f'<tool_call>{{"name": "cl</tool_call>{TICK}', ("", '<tool_call>{"name": "cl</tool_call>', [("clock", {})])),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "a</tool_call>\nb"}}</tool_call>',
            ("", "", [("weather", {"city": "a</tool_call>\nb"})]),
        ),
        (xml(city=" </parameter> </tool_call>\n"), ("", "", [("weather", {"city": " </parameter> </tool_call>\n"})])),
    ],
)
def test_a_reply_is_taken_apart_whole_or_by_the_character(text, expected):
    assert parsed([text]) == parsed(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        " plain <think> a < b <tool_c \n",
        '\n<tool_call>\n{"name": "weather", "argu',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "clock", "zone": 1}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": 1e999}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "clock"}}</tool_call>',
        '<|tool_call|>[{"name": "clock"}, 3]',
        "<|tool_call|>[]",
        xml(city="a", days=1).replace("</parameter>", "", 1),
        xml(city="a").replace("</parameter>", ""),
    ],
)
def test_what_does_not_parse_is_text(text):
    assert parsed([text]) == parsed(text) == ("", text, [])


def test_without_tools_there_are_no_calls_and_a_prompt_may_open_the_thinking():
    assert parsed(f"hm\n</think>\n\n{TICK}", None, thinking=True) == ("hm", TICK, [])


def test_text_is_held_back_only_while_it_may_be_a_call():
    parser = st.ReplyParser(TOOLS)
    pieces = ["a <", "b", " <tool_call>", " is a tag"]
    assert [parser.push(piece).content for piece in pieces] == ["a", " <b", "", " <tool_call> is a tag"]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, " 3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "-2.5e1", -25.0),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, '{"a": 1}', {"a": 1}),
        ({}, "[1]", [1]),
        ({}, "1 2", "1 2"),
    ],
)
def test_arguments_take_their_schemas_types(schema, text, expected):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "object"}]}
    tool = {"name": "weather", "parameters": {"properties": {"a": schema}, "$defs": {"loop": loop}}}
    assert repr(parsed([xml(a=text)], [tool])[2]) == repr([("weather", {"a": expected})])


def test_any_text_parses_alike_however_it_is_cut_and_none_is_lost():
    rng, called = random.Random(0), 0
    junk = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|tool_call|>",
        "</parameter>",
        *'"\\{}[]<\n é',
        TICK,
    ]
    for _ in range(1500):
        text = "".join(rng.choices(list(CALLS.values()), k=rng.randrange(3)))
        for _ in range(rng.randrange(6)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(junk) + text[at + rng.choice([0, 0, 1, 30]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=20)), len(text)]
        _, content, calls = whole = parsed([text])
        assert parsed(text[start:end] for start, end in itertools.pairwise(cuts)) == whole
        assert calls or content == text or text.lstrip().startswith("<think>")
        called += bool(calls)
    assert 300 < called < 1400


@pytest.mark.parametrize(
    "unit", ["<tool_call>[", '<tool_call>{"a":"</tool_call>', "[", "<function=a><parameter=b>", "9"]
)
def test_the_attempts_to_parse_are_bounded(unit, monkeypatch):
    replies, attempts = sys.modules["strata_triton.text.replies"], []
    parse = replies.parse_calls
    monkeypatch.setattr(replies, "parse_calls", lambda *given: attempts.append(1) or parse(*given))
    text = "<tool_call>[" + unit * 5000
    assert parsed([text]) == ("", text, []) and 0 < len(attempts) <= 256


@pytest.mark.parametrize("tools", ["clock", [1], [{"name": "a b"}], [{"name": "a", "parameters": {"a": {1}}}]])
def test_bad_tools(tools):
    with pytest.raises(st.StrataError, match="tool"):
        st.ReplyParser(tools)
