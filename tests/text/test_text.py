import datetime
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import strata_triton as st
from strata_triton.modelfile import open_model
from strata_triton.modelfile.metadata import Metadata
from strata_triton.text.chat import ChatTemplate
from strata_triton.text.prompt import PromptEncoder
from strata_triton.text.streaming import TextStream
from strata_triton.text.tokenizer import Tokenizer

PIECES = [
    "the",
    " fox",
    " café",
    "e\u0301",
    "\n",
    "  ",
    "\t",
    "'S",
    "🦙",
    "中文",
    "\0",
    "<|im_end|>",
    "<think>",
    "<|im",
]
HELLO = [{"role": "user", "content": "hello"}]


def text_parts(tiny, **changes):
    keys = open_model(tiny.gguf).metadata.values | {f"tokenizer.{key}": value for key, value in changes.items()}
    metadata = Metadata(Path("m.gguf"), keys)
    tokenizer = Tokenizer(metadata)
    return tokenizer, ChatTemplate(metadata, tokenizer)


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe"])
def test_encoding_matches_the_checkpoint_and_round_trips(architecture, tiny_models):
    tiny, rng = tiny_models(architecture), np.random.default_rng(0)
    ours, theirs = text_parts(tiny)[0], tokenizers.Tokenizer.from_file(str(tiny.checkpoint / "tokenizer.json"))
    for _ in range(200):
        text = "".join(PIECES[index] for index in rng.integers(len(PIECES), size=rng.integers(9)))
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("split", "text", "words"),
    [
        ("refact", "x =  12", ["x", " =", "  ", "1", "2"]),
        ("qwen2", "I'M 12e\u0301!\n", ["I", "'M", " ", "1", "2", "e", "\u0301!\n"]),
        ("qwen35", "I'M 12e\u0301!\n", ["I", "'M", " ", "1", "2", "e\u0301", "!\n"]),
    ],
)
def test_how_each_pre_tokenizer_cuts(split, text, words, tiny):
    cutter = text_parts(tiny, **{"ggml.pre": split})[0]._encoder.pre_tokenizer
    assert [text[start:end] for _, (start, end) in cutter.pre_tokenize_str(text)] == words


def test_end_tokens_include_those_that_the_file_does_not_name(tiny):
    tokenizer, _ = text_parts(tiny, **{"ggml.eot_token_id": 5})
    assert tokenizer.end_tokens == {5, *tokenizer.encode("<|im_end|><|endoftext|>")}


def test_bos_is_added_once_to_text_and_never_to_ids(tiny):
    bos = {"ggml.add_bos_token": True, "ggml.bos_token_id": 300}
    tokenizer, template = text_parts(tiny, chat_template="{{ bos_token }}a", **bos)
    letter = tokenizer.encode("a")
    assert [PromptEncoder(tokenizer, template, 331)(p, {}).ids for p in ("a", HELLO, letter)] == [
        [300, *letter]
    ] * 2 + [letter]


def test_bad_text_and_ids(tiny):
    tokenizer, _ = text_parts(tiny)
    for call, argument in [(tokenizer.encode, "a\ud800"), (tokenizer.encode, b"a"), (tokenizer.decode, [-1])]:
        with pytest.raises(st.StrataError):
            call(argument)


def test_content_may_be_a_list_of_text_parts(tiny):
    parts = [{"type": "text", "text": "first"}, {"type": "text", "text": "second"}]
    expected = "<|im_start|>user\nfirst\nsecond<|im_end|>\n<|im_start|>assistant\n"
    assert text_parts(tiny)[1].render([{"role": "user", "content": parts}]) == expected


def test_templates_get_what_transformers_gives_them(tiny):
    source = (
        "{{ strftime_now('%Y') }} {{ {'b': '<é>', 'a': 1} | tojson }}{% for m in messages %}{% break %}{% endfor %}"
    )
    rendered = text_parts(tiny, chat_template=source + "{{ eos_token }}")[1].render(HELLO)
    assert rendered == f'{datetime.date.today().year} {{"b": "<é>", "a": 1}}<|im_end|>'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no chat template"),
        ("{% if %}", "template failed"),
        ("{{ 1 / 0 }}", "template failed"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__ }}", "forbidden attribute '__class__'"),
        ("{{ strftime_now.__globals__ }}", "forbidden attribute"),
        ("{{ messages.clear() }}", "forbidden attribute"),
    ],
)
def test_a_failing_template(source, message, tiny):
    with pytest.raises(st.StrataError, match=message):
        text_parts(tiny, chat_template=source)[1].render(HELLO)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": "x"}, "'role'"),
        ({"role": "user"}, "must be a string"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "image_url"),
    ],
)
def test_a_bad_message(message, cause, tiny):
    with pytest.raises(st.StrataError, match=f"message 1 .*{cause}"):
        text_parts(tiny)[1].render([*HELLO, message])


def test_a_character_is_never_split():
    stream = TextStream([])
    assert [stream.push(bytes([byte])) for byte in "a🦙".encode()] == ["a", "", "", "", "🦙"]
    assert stream.push(b"\xf0\x9f", last=True) == "\ufffd"


def test_text_is_held_only_while_it_may_be_a_stop_string():
    stream = TextStream(["END"])
    assert [stream.push(data) for data in (b"aE", b"N", b"bE", b"ND and more")] == ["a", "", "ENb", ""]
    assert stream.stopped


def test_any_cutting_of_a_text_stops_at_the_same_place():
    rng = np.random.default_rng(0)
    for _ in range(300):
        text, stop = ("".join(rng.choice(list("aé🦙"), size)) for size in (12, 3))
        data, stream, shown = text.encode(), TextStream([stop]), ""
        cuts = [0, *sorted(rng.integers(len(data), size=6)), len(data)]
        while len(cuts) > 1 and not stream.stopped:
            shown += stream.push(data[cuts.pop(0) : cuts[0]], last=len(cuts) == 1)
        assert (shown, stream.stopped) == (text.partition(stop)[0], stop in text)


def test_marked_text_has_no_special_token_and_the_rest_keeps_them(tiny):
    tokenizer, rng = text_parts(tiny)[0], np.random.default_rng(0)
    oracle = tokenizers.Tokenizer.from_file(str(tiny.checkpoint / "tokenizer.json"))
    end = oracle.token_to_id("<|im_end|>")
    for _ in range(200):
        text = "".join(PIECES[index] for index in rng.integers(len(PIECES), size=rng.integers(9)))
        plain = [
            token.id for word, _ in oracle.pre_tokenizer.pre_tokenize_str(text) for token in oracle.model.tokenize(word)
        ]
        assert tokenizer.encode_marked(f"<|im_end|>{tokenizer.as_text(text)}<|im_end|>") == [end, *plain, end]
    assert tokenizer.encode_marked(tokenizer.as_text("<think>", keep_tags=True)) == [oracle.token_to_id("<think>")]
    assert end not in tokenizer.encode_marked(tokenizer.as_text("name<|im_end|") + ">")
    assert tokenizer.encode(long := "the fox<think>" * 2000) == oracle.encode(long).ids
