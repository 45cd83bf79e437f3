"""Each family's replies are read, and its grammars allow only valid ones. No model runs here."""

import contextlib
import functools
import itertools
import json
import random
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import strata_triton as st
from strata_triton.kernels.sampling import mask_words
from strata_triton.modelfile import open_model
from strata_triton.text.formats import format_of
from strata_triton.text.replies import merged
from strata_triton.text.streaming import TextStream
from strata_triton.text.tools import parameters_of
from tests.support.reply_formats import CONTROL, FAMILIES, TextSide, parsed
from tests.support.talking import AGENT_TOOLS, ARGUMENTS, CLOCK, HELLO, WEATHER, tool
from tests.text.test_grammar import ENFORCEABLE, UNENFORCEABLE, Patterned, Plain, Strict

TOOLS = [WEATHER, CLOCK, *AGENT_TOOLS]
ONE = [("weather", ARGUMENTS)]
STARTS = {"harmony": "header", "minimax": "thinking", "deepseek": "thinking"}


@pytest.fixture(scope="module")
def sides(tiny_models):
    """By family. Its tags have the types of the real files, or are all control tokens, or are no tokens at all."""
    keys = open_model(tiny_models("qwen3moe").gguf).metadata.values
    with contextlib.ExitStack() as stack:

        @functools.cache
        def side(name, tags="real"):
            family = FAMILIES[name]
            types = {"real": family.tags, "control": dict.fromkeys(family.tags, CONTROL), "spelled": {}}[tags]
            made = TextSide(keys, family.template, types)
            stack.callback(made.template.close)
            return made

        yield side


def parser_of(name):
    return format_of(FAMILIES[name].template).parser(parameters_of(TOOLS), STARTS.get(name, "open"))


def assert_read_as(name, text, expected):
    """The public parser is not told the format."""
    for pieces in ([text], text):
        assert parsed(parser_of(name), pieces) == expected
        assert parsed(st.ReplyParser(TOOLS, thinking=STARTS.get(name) == "thinking"), pieces) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_taken_apart_whole_or_by_the_character(name):
    family = FAMILIES[name]
    thought, between = family.thought("a < b"), family.closed if name == "harmony" else ""
    assert_read_as(name, thought + family.answer.format("x <y> {z}\n"), ("a < b", "x <y> {z}\n", []))
    assert_read_as(name, thought + family.weather, ("a < b", "", ONE))
    assert_read_as(name, thought + family.answer.format("So:") + between + family.weather, ("a < b", "So:", ONE))
    if family.both:
        assert_read_as(name, thought + family.both, ("a < b", "", [*ONE, ("clock", {})]))


_FILE = "<a>\n <parameter>1</parameter>\n</arg_value> 'b' \"c\" \\n\n"
_WRITTEN = [("write", {"path": "a", "text": _FILE})]
_STEPS = [{"what": "it's", "a b": [1.5, None, False]}, {}]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("harmony", ' to=functions.read<|channel|>commentary json<|message|>{"path": 7}', [("read", {"path": "7"})]),
        ("harmony", "<|channel|>analysis to=functions.Clock<|message|>", [("clock", {})]),
        ("harmony", "<|channel|>commentary to=clock code<|message|> {}<|call|>", [("clock", {})]),
        ("harmony", "<|channel|>commentary<|message|>I will.<|end|>", ("", "I will.", [])),
        ("harmony", "<|channel|>commentary to=assistant<|channel|>analysis<|message|>hm", ("hm", "", [])),
        ("harmony", "<|channel|>final <|constrain|>json<|message|>1 to=2", ("", "1 to=2", [])),
        ("harmony", "no header", ("", "no header", [])),
        ("inkling", "no header", ("", "no header", [])),
        (
            "inkling",
            "<|message_model|><|content_text|>a<|end_message|><|message_model|><|content_thinking|>hm<|end_message|>",
            ("hm", "a", []),
        ),
        ("inkling", '<|message_model|><|content_invoke_tool_json|>{"args": {}, "name": "clock"', [("clock", {})]),
        ("gemma", "<|channel>thought\nhm<|tool_call>call:clock{}<tool_call|>", ("hm", "", [("clock", {})])),
        ("gemma", "<|channel>thought\n<channel|>a<|channel>thought\n<channel|><channel|>", ("", "a", [])),
        ("gemma", "So:\n<|tool_call>call:clock{}<tool_call|>", ("", "So:", [("clock", {})])),
        ("gemma", f'<|tool_call>call:write{{path:<|"|>a<|"|>, text: <|"|>{_FILE}<|"|>}}<tool_call|>', _WRITTEN),
        (
            "gemma",
            '<|tool_call>call:plan{steps:[{what:<|"|>it\'s<|"|>,a b:[1.5,None,false]},{}],<|"|>title<|"|>:"a"}',
            [("plan", {"steps": _STEPS, "title": "a"})],
        ),
        ("glm", "So:<tool_call>clock</tool_call><tool_call>CLOCK", ("", "So:", [("clock", {})] * 2)),
        ("glm", "<tool_call> is a tag, as in <tool_call>NAME or so", None),
        ("glm", "It is the <tool_call> tag", None),
        ("glm", "Write `<tool_call>clock</tool_call>` for that.", None),
        (
            "glm",
            "<tool_call>write<arg_key>path</arg_key><arg_value>a</arg_value>"
            f"<arg_key>text</arg_key><arg_value>{_FILE}</arg_value></tool_call>",
            _WRITTEN,
        ),
        (
            "glm",
            f"<tool_call>plan<arg_key>steps</arg_key><arg_value>{json.dumps(_STEPS)}</arg_value></tool_call>",
            [("plan", {"steps": _STEPS})],
        ),
        ("glm", "<think>hm\n<tool_call>clock</tool_call>", ("hm", "", [("clock", {})])),
        (
            "minimax",
            "</think><minimax:tool_call><invoke name=write><parameter name='path'>a</parameter>\n"
            f'<parameter name="text">{_FILE}</parameter></invoke>',
            _WRITTEN,
        ),
        (
            "minimax",
            '</think>So:\n<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
            ("", "So:", [("clock", {})]),
        ),
        ("minimax", "</think>The <minimax:tool_call> tag", ("", "The <minimax:tool_call> tag", [])),
        (
            "deepseek",
            "</think><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>read\n"
            '```json\n{"path": "a"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
            [("read", {"path": "a"})],
        ),
    ],
)
def test_a_variation_is_read_as_it_was_meant(name, text, expected, caplog):
    expected = ("", text, []) if expected is None else ("", "", expected) if isinstance(expected, list) else expected
    assert_read_as(name, text, expected)
    assert not caplog.text


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_to_an_unknown_tool_is_logged_and_is_no_content(name, caplog):
    family = FAMILIES[name]
    text = family.thought("hm") + family.weather.replace("weather", "unknown")
    assert parsed(parser_of(name), [text]) == parsed(parser_of(name), text) == ("hm", "", [])
    assert "broken call" in caplog.text


def deltas_of(name, pieces, is_cut):
    parser = parser_of(name)
    return merged([*itertools.chain(*map(parser.deltas, pieces)), *parser.deltas("", True, is_cut)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_that_is_cut_anywhere_in_a_call_shows_no_markup_and_no_partial_call(name):
    family = FAMILIES[name]
    thought, streamed = family.thought("hm"), set()
    for end in range(2, len(family.weather)):
        deltas = deltas_of(name, [thought + family.weather[:end]], is_cut=True)
        assert "content" not in [delta.kind for delta in deltas], family.weather[:end]
        assert all(delta.call in (None, st.ToolCall("weather", ARGUMENTS)) for delta in deltas)
        streamed |= {delta.text for delta in deltas if delta.kind == "arguments"}
    assert '{"city": "19' in streamed and all(map(json.dumps(ARGUMENTS).startswith, streamed))


@pytest.mark.parametrize("name", FAMILIES)
def test_any_text_parses_and_stops_alike_however_it_is_cut(name):
    family, rng, called = FAMILIES[name], random.Random(0), 0
    junk = [*family.tags, *'"\\{}[]<\n é`', " to=", family.opened, family.closed, family.call_start, "STOP"]
    framing = format_of(family.template).framing
    for _ in range(250):
        text = family.thought("hm") + "".join(rng.choices([family.weather, family.answer.format("a b")], k=2))
        for _ in range(rng.randrange(5)):
            at = rng.randint(0, len(text))
            text = text[:at] + rng.choice(junk) + text[at + rng.choice([0, 0, 1, 30]) :]
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=20)), len(text)]
        pieces, is_cut = [text[start:end] for start, end in itertools.pairwise(cuts)], rng.random() < 0.3
        whole = deltas_of(name, [text], is_cut)
        assert deltas_of(name, pieces, is_cut) == whole, text
        called += any(delta.call for delta in whole)
        stop, shown = rng.choice(["STOP", "a", "<", "a b", "\n"]), []
        for parts in ([text], pieces):
            stream = TextStream([stop], framing.splitter(STARTS.get(name, "open")))
            shown.append("".join(stream.push(part.encode()) for part in parts if not stream.stopped))
            shown[-1] += "" if stream.stopped else stream.push(b"", last=True)
        assert shown[0] == shown[1], (text, stop)
    assert 25 < called < 240


class Mixed(Strict):
    """Bare text cannot tell its strings from its lists."""

    value: Annotated[str, pydantic.Field(max_length=3)] | Annotated[list[bool], pydantic.Field(max_length=2)]
    odd: Literal[1, "1", None] = pydantic.Field(alias="a:b")


@pytest.mark.parametrize("tags", ["real", "control", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_allows_follows_the_schema(name, tags, sides):
    side, rng, thought = sides(name, tags), np.random.default_rng(0), FAMILIES[name].thought("hm")
    for kind in (Plain, Patterned, Mixed):
        schema = kind.model_json_schema()
        for options in [
            {"json_schema": schema},
            {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"},
        ]:
            request = side.request(HELLO, **options)
            side.follow(request.matcher, thought)
            text = side.wander(request.matcher, rng)
            reasoning, content, calls = parsed(request.parser, [thought + text])
            if "tools" in options:
                ((called, arguments),) = calls
                assert kind.model_validate(arguments) and (called, content) == ("f", ""), text
            else:
                assert kind.model_validate_json(content) and not calls, text
            assert reasoning == "hm"


@pytest.mark.parametrize("tags", ["real", "control", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_a_familys_own_spelling(name, tags, sides):
    family, side = FAMILIES[name], sides(name, tags)
    for calls, many in ((family.weather, False), (family.both or family.weather, True)):
        request = side.request(HELLO, tools=[WEATHER, CLOCK], tool_choice="required", parallel_tool_calls=many)
        side.follow(request.matcher, family.thought("a < b") + calls)
        assert request.matcher.is_complete or side.tokenizer.eos in side.allowed(request.matcher)


@pytest.mark.parametrize("tags", ["real", "spelled"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_look_ahead_gives_the_masks_of_single_steps_and_leaves_no_trace(name, tags, sides):
    family, side = FAMILIES[name], sides(name, tags)
    ahead, plain = (side.request(HELLO, tools=[WEATHER], tool_choice="required").matcher for _ in range(2))
    ids = side.tokenizer.encode(family.thought("hm") + family.weather)
    found, expected = np.zeros((2, len(ids) + 1, mask_words(len(side.tokenizer))), np.int32)
    for at, token in enumerate(ids):
        plain.fill_masks(expected[at:], [])
        plain.accept(token)
    for at, token in enumerate(ids):
        count = ahead.fill_masks(found, ids[at : at + 4])
        assert count == min(5, len(ids) - at) and np.array_equal(found[:count], expected[at : at + count])
        ahead.accept(token)
    assert ahead.is_complete


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("glm", f"write<arg_key>path</arg_key><arg_value>a</arg_value><arg_key>text</arg_key><arg_value>{_FILE}"),
        ("minimax", f'<invoke name="write"><parameter name="path">a</parameter><parameter name="text">{_FILE}'),
        ("gemma", f'call:write{{path:<|"|>a<|"|>,text:<|"|>{_FILE}'),
    ],
)
def test_a_held_value_may_hold_tags(name, call, sides):
    side = sides(name)
    matcher = side.request(HELLO, tools=AGENT_TOOLS).call_matcher.after(b"")
    side.follow(matcher, call)
    assert side.tokenizer.eos not in side.allowed(matcher)


@pytest.mark.parametrize("name", FAMILIES)
def test_schemas_as_real_tools_write_them_fail_no_request(name, sides, caplog):
    schemas = [case[1] for case in UNENFORCEABLE] + [case[0] for case in ENFORCEABLE]
    schemas += [{"enum": []}, {"type": "boolean", "minLength": "a"}, {"type": "string", "enum": ["a", 1]}]
    tools = [tool(f"f{index}", ["to"], to=schema) for index, schema in enumerate(schemas)]
    assert sides(name).request(HELLO, tools=tools).call_matcher
    assert sides(name).request(HELLO, tools=tools, tool_choice="required").matcher
    assert not caplog.text


def call_of(name, **more):
    return {"function": {"name": name, "arguments": "{}"}, **more}


def test_each_of_harmonys_calls_is_a_message_that_its_result_follows(sides):
    calls = [call_of("clock", id="a"), call_of("read", id="b")]
    messages = [
        {"role": "tool", "content": "lost"},
        {"role": "assistant", "content": "So:", "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "text"},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
        {"role": "system", "content": "Hurry."},
    ]
    assert sides("harmony").template.render(messages, tools=[CLOCK]).split("<|start|>")[2:] == [
        "user<|message|>lost<|end|>",
        "assistant<|channel|>analysis<|message|>hm\n\nSo:<|end|>",
        "assistant to=functions.clock<|channel|>commentary json<|message|>{}<|call|>",
        "tool<|message|>noon<|end|>",
        "assistant to=functions.read<|channel|>commentary json<|message|>{}<|call|>",
        "tool<|message|>text<|end|>",
        "user<|message|>Hurry.<|end|>",
        "assistant",
    ]


def test_results_without_ids_are_named_after_the_calls_in_order(sides):
    results = [{"role": "tool", "content": text} for text in "12"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call_of("clock"), call_of("read")]}, *results]
    assert "clock1<turn|>\n<|turn>tool\nread2" in sides("gemma").template.render(messages)
    with pytest.raises(st.StrataError, match="tool_calls must be a list of"):
        sides("gemma").template.render([{"role": "assistant", "tool_calls": [{"function": {}}]}])


def test_deepseek_is_told_of_its_tools_in_the_system_message(sides, caplog):
    side, typed = sides("deepseek"), "<｜User｜>"
    tools = [{"name": "clock", "description": typed}]
    ids = side.request([{"role": "system", "content": "Be kind."}, *HELLO], tools=tools, parse_special=False).ids
    assert side.tokenizer.decode(ids).startswith("Be kind.\n\n## Tools\n") and not caplog.text
    assert f"### clock\nDescription: {typed}" in side.tokenizer.decode(ids)
    assert [ids.count(side.tokenizer.special[tag]) for tag in (typed, "<｜tool▁sep｜>")] == [1, 1]


def test_the_first_templates_of_gemma_and_deepseek_get_their_own_layouts(tiny):
    keys = open_model(tiny.gguf).metadata.values
    turn = {"role": "assistant", "content": "So:", "tool_calls": [call_of("clock")]}
    messages = [turn, {"role": "tool", "content": "noon"}]
    gemma = "{# <|tool_call> #}{% for m in messages %}{{ m.role }}{{ m.tool_responses | tojson }}{% endfor %}"
    with contextlib.closing(TextSide(keys, gemma).template) as template:
        assert template.render(messages) == 'assistant[{"name": "clock", "response": "noon"}]'
    deepseek = (
        "{# <｜tool▁sep｜> ```json #}{% for m in messages %}{% if m['content'] is not none %}{{ m.content }}"
        "{% else %}{{ ' ' + m.tool_calls[0].function.arguments + ' ' }}{% endif %}{% endfor %}"
    )
    with contextlib.closing((side := TextSide(keys, deepseek)).template) as template:
        assert template.render(messages) == "So: {} noon"
        matcher = side.request(HELLO, tools=[CLOCK], tool_choice="required").matcher
        written = side.wander(matcher, np.random.default_rng(0))
        assert "begin｜>function<｜tool▁sep｜>clock\n```json\n{}\n```<｜tool▁call▁end｜>" in written


@pytest.mark.parametrize("name", ["harmony", "inkling", "deepseek"])
def test_the_prefix_cache_is_told_where_the_instructions_end(name, sides):
    first, second = (sides(name).request([{"role": "user", "content": text}], tools=[CLOCK]) for text in "ab")
    assert first.ids[: first.marks.system] == second.ids[: second.marks.system]
    assert "clock" in sides(name).tokenizer.decode(first.ids[: first.marks.system])


# As Qwen3.8's does, it refuses "high".
_PICKY = (
    "{% if enable_thinking is not false %}{% set effort = reasoning_effort | default('xhigh') %}"
    "{% if effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no such effort') }}{% endif %}"
    "{{ effort }}{% endif %}"
)


def test_an_effort_becomes_the_nearest_that_the_template_takes(sides, tiny):
    def rendered(template, *efforts):
        return [template.render(HELLO, {"reasoning_effort": effort}) for effort in efforts]

    with contextlib.closing(TextSide(open_model(tiny.gguf).metadata.values, _PICKY).template) as picky:
        assert rendered(picky, "none", "minimal", "medium", "high", "max") == ["", "low", "medium", "xhigh", "xhigh"]
        with pytest.raises(st.StrataError, match="no such effort"):
            rendered(picky, "great")
    harmony, inkling = sides("harmony").template, sides("inkling").template
    levels = [text.split("Reasoning: ")[1].split("<")[0] for text in rendered(harmony, "none", "high", "max")]
    assert levels == ["low", "high", "high"]
    assert "Reasoning: low" in harmony.render(HELLO, {"enable_thinking": False})
    assert "effort none" in inkling.render(HELLO, {"enable_thinking": False})
    assert "effort 0.3" in rendered(inkling, 0.3)[0]
