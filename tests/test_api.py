import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices

PROMPT = "the quick brown fox"


@pytest.fixture
def llm(tiny):
    with st.load(tiny.gguf, context=64, precision="exact") as model:
        yield model


def greedy(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, **{"temperature": 0, "max_tokens": 12} | options)


def test_greedy_tokens_match_transformers(llm, tiny):
    ids = llm.tokenizer.encode(PROMPT)
    expected = tiny.reference.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
    out = greedy(llm)
    assert (out.tokens, out.text, out.finish_reason) == (expected, llm.tokenizer.decode(expected), "length")
    assert (out.stats.prompt_tokens, out.stats.completion_tokens) == (len(ids), 12)
    assert out.stats.prompt_tok_s > 0 and out.stats.decode_tok_s > 0


def test_every_form_of_prompt(llm, tiny):
    text = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    ids, expected = llm.tokenizer.encode(text), greedy(llm, text).tokens
    for prompt in ([{"role": "user", "content": "hi"}], ids, tuple(ids), np.array(ids), torch.tensor(ids)):
        assert greedy(llm, prompt).tokens == expected
    assert st.generate(tiny.gguf, text, precision="exact", temperature=0, max_tokens=12).tokens == expected


def test_the_stream_is_the_reply(llm):
    chunks = list(llm.stream(PROMPT, temperature=0, max_tokens=12))
    assert "".join(chunk.text for chunk in chunks) == greedy(llm).text
    assert [chunk.finish_reason for chunk in chunks] == [None] * 11 + ["length"]


def test_the_seed_repeats_a_reply(llm):
    replies = [llm.generate(PROMPT, max_tokens=12, seed=seed).tokens for seed in (0, 0, -1, None, None)]
    assert replies[0] == replies[1]
    assert len(set(map(tuple, replies))) == 4


def test_a_stop_string_that_spans_tokens(llm):
    whole = greedy(llm)
    stop = whole.text[2:5]
    assert not any(stop in llm.tokenizer.decode([token]) for token in whole.tokens)
    for given in (stop, ["never said", stop]):
        out = greedy(llm, stop=given)
        assert (out.text, out.finish_reason) == (whole.text.partition(stop)[0], "stop")


@pytest.mark.parametrize("key", ["eos", "eot", "eom"])
def test_every_end_token_stops_the_reply(key, llm, contents, tmp_path):
    whole = greedy(llm).tokens
    contents.keys[f"tokenizer.ggml.{key}_token_id"] = whole[3]
    with st.load(contents.write(tmp_path / "m.gguf"), precision="exact") as changed:
        out = greedy(changed)
    assert (out.tokens, out.finish_reason) == (whole[: whole.index(whole[3])], "stop")


@pytest.mark.parametrize(("length", "max_tokens", "expected"), [(60, None, 4), (63, 9, 1), (64, 9, 0), (5, 0, 0)])
def test_a_full_context_ends_with_length(length, max_tokens, expected, llm):
    out = greedy(llm, [5] * length, max_tokens=max_tokens)
    assert (len(out.tokens), out.finish_reason) == (expected, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * 65, {}, "65 tokens but the context holds 64"),
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([331], {}, "331 is not in the vocabulary"),
        ([1.5], {}, "integers"),
        ([[1, 2]], {}, "flat sequence"),
        (b"text", {}, "integers"),
        (None, {}, "must be text"),
        ({"role": "user", "content": "hi"}, {}, "list of chat messages"),
        (PROMPT, {"temprature": 1}, "did you mean 'temperature'"),
        (PROMPT, {"temperature": -1}, "at least 0"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 1.5}, "from 0 to 1"),
        (PROMPT, {"top_k": 2.5}, "an integer"),
        (PROMPT, {"max_tokens": -1}, "max_tokens"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty"),
        (PROMPT, {"seed": "1"}, "seed"),
        (PROMPT, {"stop": [""]}, "stop"),
        (PROMPT, {"logprobs": 21}, "from 0 to 20"),
        (PROMPT, {"json_schema": "{}"}, "must be a JSON schema"),
        (PROMPT, {"tools": [{"name": "clock"}]}, "or no tools"),
        (PROMPT, {"cancel": True}, "threading.Event"),
        (PROMPT, {"chat_template_kwargs": {"enable_thinking": False}}, "use no chat template"),
        ([{"role": "user", "content": "hi"}], {"chat_template_kwargs": "off"}, "must be a dict"),
        ([{"role": "user", "content": "hi"}], {"chat_template_kwargs": {"messages": []}}, "cannot hold 'messages'"),
    ],
)
def test_a_bad_request_raises_at_once_and_the_model_stays_usable(prompt, options, message, llm):
    before = greedy(llm).tokens
    with pytest.raises(st.StrataError, match=message):
        llm.stream(prompt, **options)
    assert greedy(llm).tokens == before


@pytest.mark.parametrize("ids", [[], [5] * 65, [-1], "text"])
def test_logits_checks_its_ids(ids, llm):
    with pytest.raises(st.StrataError):
        llm.logits(ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contxt": 5}, "did you mean 'context'"),
        ({"context": 0}, "context must be"),
        ({"prefill": "8"}, "prefill must be"),
        ({"threads": True}, "threads must be"),
        ({"kv": "int4"}, "'f16' or 'int8'"),
        ({"precision": "half"}, "'fast' or 'exact'"),
        ({"context": 2_000_000_000}, "GiB are free.*lower context"),
    ],
)
def test_bad_load_options(options, message, tiny):
    with pytest.raises(st.StrataError, match=message):
        st.load(tiny.gguf, **options)


def test_weights_that_do_not_fit_are_refused_before_loading(tiny, triton_device, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1000)
    monkeypatch.setattr(devices, "upload", None)
    with pytest.raises(st.StrataError, match="smaller quantization"):
        st.load(tiny.gguf, device=str(triton_device))


def test_interleaved_and_abandoned_streams(llm):
    expected = [greedy(llm, prompt).tokens for prompt in (PROMPT, "the café")]
    next(llm.stream("abandoned"))
    found = [[], []]
    for chunks in zip(*(llm.stream(p, temperature=0, max_tokens=12) for p in (PROMPT, "the café")), strict=True):
        llm.logits([1, 2, 3])
        for tokens, chunk in zip(found, chunks, strict=True):
            tokens += chunk.tokens
    assert found == expected


def test_threads_take_turns(llm):
    prompts = [[token] * 10 for token in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda p: greedy(llm, p).tokens, prompts)) == [greedy(llm, p).tokens for p in prompts]


def test_threads_may_mix_streams_chats_schemas_and_logits(llm):
    def work(number):
        prompt = [{"role": "user", "content": f"fox {number}"}] if number % 2 else [number] * 10
        schema = {"type": "array", "items": {"type": "boolean"}} if number % 3 == 0 else None
        chunks = llm.stream(prompt, seed=number, max_tokens=8, json_schema=schema)
        return [(chunk.tokens, llm.logits([number]).tolist()) for chunk in chunks]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(12))) == list(map(work, range(12)))


def test_cancel_ends_a_reply_with_its_figures(llm):
    cancel, expected = threading.Event(), greedy(llm).tokens[:1]
    stream = llm.stream(PROMPT, temperature=0, cancel=cancel)
    assert next(stream).tokens == expected
    cancel.set()
    assert [(chunk.finish_reason, chunk.stats.completion_tokens) for chunk in stream] == [("cancelled", 1)]
    assert greedy(llm, cancel=cancel).tokens == []


def test_special_tokens_in_a_prompt_count_unless_told_otherwise(llm):
    for prompt in ("<|im_end|>", [{"role": "user", "content": "<|im_end|>"}]):
        special, plain = (greedy(llm, prompt, parse_special=setting).stats.prompt_tokens for setting in (None, False))
        assert plain - special == len("<|im_end|>") - 1


def test_the_number_of_workers_changes_no_bit_and_leaves_torch_alone(tiny):
    threads, results = torch.get_num_threads(), []
    for workers in (1, 1000):
        with st.load(tiny.gguf, device="cpu", threads=workers) as llm:
            results.append(llm.logits(list(range(30))))
        assert torch.get_num_threads() == threads
    assert torch.equal(*results)


def test_closing_frees_the_engine_at_once(llm):
    engine, stream = weakref.ref(llm.engine), llm.stream(PROMPT, temperature=0)
    next(stream)
    gc.disable()
    try:
        llm.close()
        assert engine() is None
    finally:
        gc.enable()
    for use in (lambda: next(stream), lambda: llm.generate(PROMPT), lambda: llm.logits([1])):
        with pytest.raises(st.StrataError, match="closed"):
            use()
