"""The kinds of vocabulary, each made by hand, so that the expected tokens can be read off."""

import numpy as np
import pytest
from gguf import TokenType

from strata_triton.modelfile import open_model
from tests.support.reply_formats import CONTROL, FAMILIES, TAG, TextSide
from tests.support.talking import HELLO


def keys_of(tokens, merges, types=None, **more):
    keys = {"tokens": tokens, "merges": merges, "token_type": np.int32(types or [TokenType.NORMAL] * len(tokens))}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


_SAMPLE = "HTTPServer's camelCase 12345 .ab 中文x!/\n"
_CASED = ["HTTPServer's", " camel", "Case", " ", "123", "45", " .", "ab", " 中文x", "!/\n"]
_UNCASED = ["HTTPServer", "'s", " camelCase", " ", "123", "45", " ."]


@pytest.mark.parametrize(
    ("split", "words"),
    [
        *[(split, _CASED) for split in ("gpt-4o", "minimax-m2", "inkling2")],
        ("glm4", [*_UNCASED, "ab", " 中文x", "!/\n"]),
        ("deepseek-v3", [*_UNCASED, "ab", " ", "中文", "x", "!/\n"]),
    ],
)
def test_how_each_pre_tokenizer_cuts(split, words):
    cutter = TextSide(keys_of(["a"], [], model="gpt2", pre=split), "").tokenizer._encoder.pre_tokenizer
    assert [_SAMPLE[start:end] for _, (start, end) in cutter.pre_tokenize_str(_SAMPLE)] == words


@pytest.mark.parametrize(("split", "expected"), [("gpt-4o", [4, 2]), ("glm4", [5]), ("inkling2", [5])])
def test_some_take_a_whole_word_that_no_merge_leads_to(split, expected):
    keys = keys_of(["a", "b", "c", "/", "ab", "abc"], ["a b"], model="gpt2", pre=split)
    tokenizer = TextSide(keys, "", {"/ab": TAG}).tokenizer
    assert tokenizer.encode("abc") == expected
    assert (tokenizer.encode("/ab"), tokenizer.encode_marked(tokenizer.as_text("/ab"))) == ([6], [3, 4])


@pytest.fixture
def gemma():
    tokens = ["<bos>", "a", "▁", "▁a", "a▁a", "\n", "\n\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [CONTROL] + [TokenType.NORMAL] * 6 + [TokenType.BYTE] * 256
    keys = keys_of(tokens, ["▁ a", "a ▁a", "\n \n"], types, model="gemma4", bos_token_id=0)
    side = TextSide(keys, "{{ bos_token }}{{ messages[0].content }}")
    yield side
    side.template.close()


def test_gemma_merges_across_spaces_and_falls_back_to_bytes(gemma):
    text, ids = "a a \n\né", [4, 2, 6, 7 + 0xC3, 7 + 0xA9]
    assert (gemma.tokenizer.encode(text), gemma.tokenizer.decode(ids)) == (ids, text)
    assert gemma.request("a").ids == gemma.request([{"role": "user", "content": "a"}]).ids == [0, 1]


def test_a_grammar_can_spell_gemmas_sign_for_a_space(gemma):
    matcher = gemma.request(HELLO, json_schema={"const": "a a▁é"}).matcher
    assert gemma.wander(matcher, np.random.default_rng(0)) == '"a a▁é"'


@pytest.mark.parametrize(
    ("name", "named", "ends"),
    [
        ("harmony", "<|end|>", "<|call|><|return|><|endoftext|>"),
        ("inkling", "<|end_message|>", "<|content_model_end_sampling|>"),
        ("gemma", "<turn|>", "<turn|><|tool_response><|endoftext|>"),
        ("glm", "<|endoftext|>", "<|user|><|observation|><|endoftext|>"),
        ("minimax", "<|endoftext|>", "[e~[<|endoftext|>"),
        ("deepseek", "<|endoftext|>", "<｜end▁of▁sentence｜><|endoftext|>"),
    ],
)
def test_each_familys_end_tokens_whatever_the_file_names(name, named, ends, tiny):
    keys, tags = open_model(tiny.gguf).metadata.values, FAMILIES[name].tags
    (eot,) = TextSide(keys, "", tags).tokenizer.encode(named)
    tokenizer = TextSide(keys | {"tokenizer.ggml.eot_token_id": eot}, "", tags).tokenizer
    assert tokenizer.end_tokens == set(tokenizer.encode(f"{ends}<|im_end|>"))
