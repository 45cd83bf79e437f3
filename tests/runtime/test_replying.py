"""The file's sampling defaults, the thinking's budget, and where stop strings apply."""

import json

import pytest

import strata_triton as st
from tests.support.talking import HELLO, make_say

KEYS = {"temp": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
SAME = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
PLAIN = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def with_keys(contents, path, keys):
    contents.keys |= {f"general.sampling.{key}": value for key, value in keys.items()}
    return contents.write(path)


def test_the_files_sampling_keys_are_the_defaults_key_by_key(tiny, contents, tmp_path, call):
    path, options = with_keys(contents, tmp_path / "keys.gguf", KEYS), {"max_tokens": 30, "seed": 0}
    with st.load(path, device="cpu") as llm, st.load(tiny.gguf, device="cpu") as bare:
        for given in [{}, PLAIN, *({name: value} for name, value in PLAIN.items())]:
            assert llm.generate("a", **options, **given).tokens == bare.generate("a", **options, **SAME | given).tokens
        expected = llm.generate("a", **options).text
        assert expected != bare.generate("a", **options).text
    flags = ("--raw", "--device", "cpu", "--max-tokens", 30, "--seed", 0)
    assert call("generate", path, "a", *flags)[1] == expected + "\n"


def test_a_senseless_or_unsupported_key_is_passed_over_with_a_warning(contents, tmp_path, caplog):
    keys = {"temp": float("nan"), "top_p": "high", "top_k": -1, "min_p": 0.25, "mirostat": 2, "xtc_probability": 0.0}
    with st.load(with_keys(contents, tmp_path / "keys.gguf", keys), device="cpu") as llm:
        assert vars(llm.filters) == PLAIN | {"min_p": 0.25}
    assert [message.split()[2].removeprefix("general.sampling.") for message in caplog.messages] == [
        *("temp", "top_p", "mirostat")
    ]


@pytest.mark.parametrize(("form", "opening"), [("xml", ""), ("json", "<think>")])
@pytest.mark.parametrize("budget", [0, 1, 30])
def test_a_model_is_made_to_answer_after_its_budget(form, opening, budget, talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers(form), opening + "?" * 50)
    expected = opening + "?" * budget + "\n</think>" + "?" * (48 - budget)
    drafted = st.generate(llm.path, HELLO, device="cpu", draft="ngram", spec=8, thinking_budget=budget)
    for out in (drafted, llm.generate(HELLO, thinking_budget=budget)):
        assert (out.text, out.reasoning, out.content) == (expected, "?" * budget, "?" * (48 - budget))
    assert drafted.stats.accepted > 20


def test_a_budget_leaves_a_shorter_thinking_and_the_answer_alone(talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers("xml"), text := "??</think>" + "!" * 20)
    assert llm.generate(HELLO, thinking_budget=3).text == text


def test_a_budget_without_thinking_for_text_and_before_a_schema(talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers("xml"), "?" * 9)
    assert llm.generate(HELLO, thinking_budget=2, chat_template_kwargs={"enable_thinking": False}).text == "?" * 9
    assert llm.generate("a<think>\n", thinking_budget=2).text == "??\n</think>?????"
    assert json.loads(llm.generate(HELLO, thinking_budget=2, json_schema={"const": [1]}).content) == [1]


@pytest.mark.parametrize(
    ("form", "opening"), [("xml", ""), ("json", "\n<think>\n")], ids=["opened by the prompt", "opened by the model"]
)
@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [
        ("Question:", "Question: a\nb", "c\n"),
        ("\n", "Question: a\nb", "c"),
        ("c", "Question: a\nb", ""),
        ("</think>", "Question: a\nb", ""),
        ("b\n</think", "Question: a", ""),
    ],
)
def test_stop_strings_apply_to_the_answer(form, opening, stop, reasoning, content, talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers(form), f"{opening}Question: a\nb\n</think>\n\nc\nQuestion: d")
    out = llm.generate(HELLO, stop=stop)
    assert (out.reasoning, out.content, out.stop_string) == (reasoning, content, stop)


def test_in_a_reply_to_text_they_apply_everywhere(talkers, monkeypatch):
    make_say(monkeypatch, llm := talkers("xml"), "<think>a!b")
    assert llm.generate("a", stop="!").text == "<think>a"
