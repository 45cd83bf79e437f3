import itertools
import json
import random

import pytest

import strata_triton as st
from strata_triton.text.literals import value_of
from strata_triton.text.replies import merged
from strata_triton.text.scanner import Scanner
from tests.support.slips import SLIPS
from tests.support.talking import AGENT_TOOLS, ARGUMENTS, CALLS, CLOCK, WEATHER, xml

TOOLS = [WEATHER, CLOCK]
TICK = '<tool_call>{"name": "clock"}</tool_call>'
BOTH = [("weather", ARGUMENTS), ("clock", {})]


def parsed(pieces, tools=TOOLS, thinking=False):
    parser = st.ReplyParser(tools, thinking)
    parts = [*map(parser.push, pieces), parser.push("", last=True)]
    calls = [(call.name, call.arguments) for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def deltas_of(pieces, tools=TOOLS, is_cut=False):
    parser = st.ReplyParser(tools)
    return merged([*itertools.chain(*map(parser.deltas, pieces)), *parser.deltas("", True, is_cut)])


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
        (f'<tool_call>{{"name": "cl</tool_call>{TICK}', ("", "", [("clock", {})])),
        (
            '<tool_call>{"name": "weather", "arguments": {"city": "a</tool_call>\nb"}}</tool_call>',
            ("", "", [("weather", {"city": "a</tool_call>\nb"})]),
        ),
        ('<tool_call>{"name": "weather", "city": "a"}</tool_', ("", "", [("weather", {"city": "a"})])),
        (" plain <think> a < b <tool_c \n", ("", " plain <think> a < b <tool_c \n", [])),
        (
            xml("weather", city=" </parameter> </tool_call>\n"),
            ("", "", [("weather", {"city": " </parameter> </tool_call>\n"})]),
        ),
    ],
)
def test_a_reply_is_taken_apart_whole_or_by_the_character(text, expected):
    assert parsed([text]) == parsed(text) == expected


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_read_as_it_was_meant(name):
    text, expected = SLIPS[name]
    assert parsed([text], AGENT_TOOLS, thinking=True) == parsed(text, AGENT_TOOLS, thinking=True) == expected


@pytest.mark.parametrize(
    "text",
    [
        '\n<tool_call>\n{"name": "weather", "argu',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "clock", "zone": 1}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": 1e999}}</tool_call>',
        '<tool_call>{"name": "clock", "arguments": {"a": ' + "[" * 5000,
        "<|tool_call|>[]",
        "<tool_call>\n</tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nunfinish",
        xml("unknown").removeprefix("<tool_call>"),
    ],
)
def test_a_broken_call_is_logged_and_is_no_content(text, caplog):
    assert parsed([f"So:\n{text}"]) == parsed(f"So:\n{text}") == ("", "So:", [])
    assert "broken call" in caplog.text


@pytest.mark.parametrize("form", CALLS)
def test_a_reply_that_is_cut_anywhere_in_its_calls_shows_no_markup_and_no_partial_call(form):
    text, whole = f"So:\n{CALLS[form]}", deltas_of([CALLS[form]])
    calls, arguments = [delta.call for delta in whole if delta.call], whole[1].text
    for end in range(len("So:\n<t"), len(text)):
        content, *deltas = deltas_of([text[:end]], is_cut=True)
        assert content[:2] == ("content", "So:") and "content" not in [delta.kind for delta in deltas]
        ended = [delta.call for delta in deltas if delta.call]
        assert ended == calls[: len(ended)]
        assert len(deltas) < 2 or arguments.startswith(deltas[1].text)


@pytest.mark.parametrize(
    ("start", "shown"),
    [
        ('<tool_call>\n<function=write>\n<parameter=text>\nDear\n"K', '{"text": "Dear\\n\\"K'),
        ('<tool_call>\n{"name": "write", "arguments": {"text": "Dear', '{"text": "Dear'),
        ("<tool_call>\n<function=plan>\n<parameter=steps>\n[{'a': True, 'b': 'c", '{"steps": [{"a": true, "b": "c'),
        ("<tool_call>\n<function=plan>\n<parameter=other>\n" + "a" * 65, '{"other": "' + "a" * 65),
    ],
)
def test_arguments_come_as_they_are_written(start, shown):
    name, arguments = st.ReplyParser(AGENT_TOOLS).deltas(start)
    assert name.kind == "name" and arguments[:2] == ("arguments", shown)


def test_literals_are_read_as_json_and_python_write_them():
    rng = random.Random(0)

    def value(depth):
        text = "".join(rng.choices("a\"'\\\n\t\x01é🎉/", k=rng.randrange(5)))
        items = [value(depth - 1) for _ in range(rng.randrange(3))] if depth else []
        named = {f"{text}{index}": item for index, item in enumerate(items)}
        return rng.choice([None, True, False, -3, 2.5e-20, text, items, items, named, named])

    for expected in (value(3) for _ in range(300)):
        for text in (json.dumps(expected), json.dumps(expected, indent=1, ensure_ascii=False), repr(expected)):
            assert repr(value_of(text)) == repr(expected)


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
        ({"type": "array"}, "(1, {a: 'b'},)", [1, {"a": "b"}]),
        ({"type": "array"}, "[1, {'a': x}]", "[1, {'a': x}]"),
        ({"type": "array"}, "[1] or so", "[1] or so"),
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
    assert repr(parsed([xml("weather", a=text)], [tool])[2]) == repr([("weather", {"a": expected})])


def test_any_text_parses_alike_however_it_is_cut():
    rng, called = random.Random(0), 0
    junk = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|tool_call|>",
        "</parameter>",
        "</function>",
        "```",
        *'"\\{}[]<\n é`',
        TICK,
    ]
    for _ in range(1500):
        text = "".join(rng.choices(list(CALLS.values()), k=rng.randrange(3)))
        for _ in range(rng.randrange(6)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(junk) + text[at + rng.choice([0, 0, 1, 30]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=20)), len(text)]
        is_cut = rng.random() < 0.3
        whole = deltas_of([text], is_cut=is_cut)
        assert deltas_of([text[start:end] for start, end in itertools.pairwise(cuts)], is_cut=is_cut) == whole
        for arguments, end in itertools.pairwise(whole):
            assert not end.call or json.loads(arguments.text) == end.call.arguments
        called += any(delta.call for delta in whole)
    assert 300 < called < 1400


@pytest.mark.parametrize(
    "unit", ["<tool_call>[", 'a<tool_call>{"a":"', "[", "<function=clock><parameter=b>", "</parameter> ", "9"]
)
@pytest.mark.parametrize("start", ["<think>", "<tool_call>\n<function=weather>\n<parameter=city>\n"])
def test_parsing_takes_linear_time(start, unit, monkeypatch):
    looks, sees = [], Scanner.sees
    monkeypatch.setattr(Scanner, "sees", lambda *given: looks.append(1) or sees(*given))
    parsed([text := start + unit * 1000])
    assert 0 < len(looks) < 3 * len(text)


@pytest.mark.parametrize("tools", ["clock", [1], [{"name": "a b"}], [{"name": "a", "parameters": {"a": {1}}}]])
def test_bad_tools(tools):
    with pytest.raises(st.StrataError, match="tool"):
        st.ReplyParser(tools)
