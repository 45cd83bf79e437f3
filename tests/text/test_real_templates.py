"""Against the templates and the vocabularies in llama.cpp's source, which `make test-slow` unpacks."""

import contextlib
import json
import random

import numpy as np
import pytest
import tokenizers

from strata_triton.modelfile import open_model
from strata_triton.text.call_hold import CallHold
from tests.support.command import ROOT
from tests.support.reply_formats import FAMILIES, TextSide, parsed
from tests.support.talking import CLOCK, HELLO, tool

pytestmark = pytest.mark.slow
LLAMA = ROOT / ".cache/llama"

TEMPLATES = {
    "openai-gpt-oss-120b": "harmony",
    "thinkingmachines-Inkling-2-Small": "inkling",
    "google-gemma-4-31B-it": "gemma",
    "GLM-4.6": "glm",
    "GLM-4.7-Flash": "glm",
    "MiniMax-M2": "minimax",
    "deepseek-ai-DeepSeek-V3.1": "deepseek",
    "Qwen3-Coder": None,
    "Qwen3.5-4B": None,
}
THINKING = {"enable_thinking": True}
WRITE = tool(
    "write",
    ["path"],
    path="string",
    size={"type": "integer", "enum": [1, 7], "default": 1},
    steps={"type": "array", "items": {"type": "object"}},
    text="string",
)
ARGUMENTS = {"path": "007", "size": 7, "steps": [{"done": False, "what": "é"}], "text": '<a b="c">\n  \\d\n</a>'}


def vocabulary(name):
    return open_model(LLAMA / f"vocab/ggml-vocab-{name}.gguf").metadata.values


def test_llama_cpps_vectors_for_gemma():
    tokenizer, path = TextSide(vocabulary("gemma-4"), "").tokenizer, LLAMA / "vocab/ggml-vocab-gemma-4.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(expected) == 46
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


# As the models' tokenizer.json files have them.
_O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GLM = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(
    ("split", "patterns", "ignore_merges"),
    [
        ("gpt-4o", [_O200K], False),
        ("minimax-m2", [_O200K], False),
        ("inkling2", [_O200K], True),
        ("glm4", [_GLM], True),
        ("deepseek-v3", [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _DEEPSEEK], False),
    ],
)
def test_a_split_without_vectors_is_that_of_tokenizers_on_a_real_vocabulary(split, patterns, ignore_merges):
    keys, steps = vocabulary("qwen2"), tokenizers.pre_tokenizers
    ids = {text: index for index, text in enumerate(keys["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=ignore_merges))
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    oracle.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    ours, rng = TextSide(keys | {"tokenizer.ggml.pre": split}, "").tokenizer, random.Random(0)
    texts = (LLAMA / "vocab/ggml-vocab-qwen35.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    texts += [ours.decode(rng.choices(range(150_000), k=30)) for _ in range(300)]
    assert [ours.encode(text) for text in texts] == [oracle.encode(text).ids for text in texts]


@pytest.fixture(scope="module", params=TEMPLATES)
def side(request):
    """Only Gemma's and Qwen's own vocabularies are at hand. The other families add their tags to Qwen's."""
    family, source = TEMPLATES[request.param], (LLAMA / f"templates/{request.param}.jinja").read_text()
    tags = FAMILIES[family].tags | {"<think>": 4} if family else {}
    made = TextSide(vocabulary({"gemma": "gemma-4", None: "qwen35"}.get(family, "qwen2")), source, tags)
    made.name, made.family = request.param, family
    with contextlib.closing(made.template):
        yield made


def turn_of(side, calls):
    """Return the tokens that the template prints for a turn with calls, after its prompt and up to its end."""
    turn = {"role": "assistant", "content": "", "reasoning_content": "Let me see.", "tool_calls": calls}
    prompt = side.template.render(HELLO, THINKING, [WRITE, CLOCK])
    whole = side.template.render([*HELLO, turn, {"role": "tool", "content": "done"}], THINKING, [WRITE, CLOCK])
    assert whole.startswith(prompt)
    ids = side.tokenizer.encode(whole.removeprefix(prompt))
    return ids[: next(at for at, token in enumerate(ids) if token in side.tokenizer.end_tokens)]


def test_the_calls_that_a_template_prints_are_parsed_and_allowed(side):
    calls = [("write", ARGUMENTS), ("clock", {})][: 1 if side.family == "harmony" else 2]
    ids = turn_of(side, [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls])
    text = side.tokenizer.decode(ids)
    options = {"tools": [WRITE, CLOCK], "chat_template_kwargs": THINKING}
    thought = "" if side.name in ("Qwen3-Coder", "deepseek-ai-DeepSeek-V3.1") else "Let me see."
    for pieces in ([text], text):
        assert parsed(side.request(HELLO, **options).parser, pieces) == (thought, "", calls)

    forced = side.request(HELLO, tool_choice="required", parallel_tool_calls=True, **options).matcher
    side.follow(forced, text)

    free, held = side.request(HELLO, **options), 0
    hold = CallHold(free.call_matcher)
    for token in ids:
        if hold.matcher:
            assert token in side.allowed(hold.matcher)
            held += 1
        free.parser.deltas(side.tokenizer.decode([token]))
        hold.follow(token, free.parser.open_call, free.parser.unread.encode())
    assert held > 30


def test_a_conversation_with_tools_shows_all_its_parts(side, caplog):
    calls = [
        {"id": "a", "function": {"name": "write", "arguments": json.dumps(ARGUMENTS)}},
        {"id": "b", "function": {"name": "clock", "arguments": ""}},
    ]
    messages = [
        {"role": "system", "content": "Be kind."},
        *HELLO,
        {"role": "assistant", "content": "Hi there.", "tool_calls": []},
        {"role": "user", "content": "Write it."},
        {"role": "assistant", "content": "At once.", "reasoning_content": "Let me see.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "written"},
        {"role": "tool", "tool_call_id": "b", "content": "noon"},
        {"role": "system", "content": "Hurry."},
    ]
    request = side.request(messages, tools=[WRITE, CLOCK], parse_special=False, chat_template_kwargs=THINKING)
    prompt = side.tokenizer.decode(request.ids)
    for part in ("Be kind.", "steps", "Hi there.", "Write it.", "At once.", "007", "written", "noon", "Hurry."):
        assert part in prompt
    assert ("Let me see." in prompt) or side.family in (None, "deepseek", "minimax")  # a user's turn has followed
    assert prompt.count("clock") >= 2 and not caplog.text
    if side.family == "gemma":
        assert request.ids[0] == side.tokenizer.bos and request.ids.count(side.tokenizer.bos) == 1
        assert side.template.render(messages[:-1], THINKING).endswith("At once.<turn|>\n<|turn>model\n")
    if side.family == "harmony":
        assert 'functions.write to=assistant<|channel|>commentary<|message|>"written"' in prompt


def test_a_schema_holds_with_thinking_off_and_at_each_effort(side):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 5}, "minItems": 2, "maxItems": 2}
    for effort in ("none", "minimal", "high", "max"):
        request = side.request(HELLO, json_schema=schema, chat_template_kwargs={"reasoning_effort": effort})
        family = FAMILIES.get(side.family, FAMILIES["minimax"])
        if request.start == "thinking":
            thought = "hm</think>"
        else:
            thought = "" if request.start == "answer" else family.thought("hm")
        side.follow(request.matcher, thought)
        text = thought + side.wander(request.matcher, np.random.default_rng(0))
        assert [len(item) <= 5 for item in json.loads(parsed(request.parser, [text])[1])] == [True, True]
