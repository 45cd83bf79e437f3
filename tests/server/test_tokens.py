"""The routes and fields that an evaluation harness needs."""

import pytest
import torch

import strata_triton as st
from strata_triton.options import Sampling
from tests.support.serving import serving
from tests.support.talking import HELLO, make_say


def test_an_echo_scores_each_prompt_as_transformers_does_and_reuses_their_start(served, tiny):
    start = list(range(40, 140))
    prompts = [[*start, 7, 8], [*start, 9], [*start, 7, 10, 11]]
    request = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    reply = served.openai.completions.create(**request)
    assert reply.usage.prompt_tokens_details.cached_tokens >= 2 * (len(start) - 1)
    streamed = {
        chunk.choices[0].index: chunk.choices[0] for chunk in served.openai.completions.create(**request, stream=True)
    }
    for ids, choice in zip(prompts, reply.choices, strict=True):
        rows, found = tiny.reference(torch.tensor([ids])).logits[0].log_softmax(-1), choice.logprobs
        expected = [*rows[range(len(ids) - 1), ids[1:]].tolist(), rows[-1].max().item()]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(expected, abs=5e-5)
        best = [value for top in found.top_logprobs[1:] for value in top.values()]
        assert best == pytest.approx(rows.topk(2).values.flatten().tolist(), abs=5e-5)
        assert streamed[choice.index].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=5e-5)


@pytest.fixture
def with_bos(contents, tmp_path):
    bos = contents.keys["tokenizer.ggml.tokens"].index("<|im_start|>")
    contents.keys |= {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": bos}
    contents.keys |= {"general.sampling.top_k": 20}
    with st.load(contents.write(tmp_path / "bos.gguf"), device="cpu") as llm:
        with serving(llm, Sampling(temperature=0.5)) as served:
            yield served


def test_an_echos_offsets_count_from_the_prompt_and_its_last_entry_was_drawn(with_bos, monkeypatch):
    make_say(monkeypatch, with_bos.llm, "")
    for most, last in [(0, []), (1, ["<|im_end|>"])]:
        request = {"prompt": "?ü!", "echo": True, "logprobs": 0, "max_tokens": most}
        (choice,) = with_bos.ask("/v1/completions", request)[1]["choices"]
        assert (choice["text"], choice["logprobs"]["tokens"][4:]) == ("?ü!", ["!", *last])
        assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 2, 3][: 5 + most]


def test_prompt_logprobs_in_vllms_form(served):
    scores = served.llm.generate(HELLO, prompt_logprobs=1, max_tokens=0).prompt_logprobs
    first, *rows = served.ask("/v1/chat/completions", {"messages": HELLO, "prompt_logprobs": 1, "max_tokens": 1})[1][
        "prompt_logprobs"
    ]
    assert first is None
    for row, score in zip(rows, scores, strict=True):
        assert {int(token): entry["logprob"] for token, entry in row.items()} == {
            score.token: score.logprob
        } | score.best


def test_tokenize_and_detokenize(with_bos):
    def tokens(**body):
        return with_bos.ask("/tokenize", body)[1]["tokens"]

    tokenizer, text = with_bos.llm.tokenizer, "the café<|im_end|>" * 500  # more than the context holds
    ids = tokenizer.encode(text)
    assert tokens(content=text) == tokens(prompt=text, add_special_tokens=False) == ids
    assert tokens(content=text, add_special=True) == tokens(prompt=text) == [tokenizer.bos, *ids]
    assert tokens(content="<|im_end|>", parse_special=False) == tokenizer.encode_plain("<|im_end|>")
    assert tokens(messages=HELLO) == tokenizer.encode(with_bos.llm.template.render(HELLO))
    assert [token["piece"] for token in tokens(content="?ü", with_pieces=True)] == ["?", [0xC3], [0xBC]]
    assert tokens(content="") == []
    assert with_bos.ask("/detokenize", {"tokens": ids})[1] == {"content": text, "prompt": text}
    for path, body in [("/tokenize", {}), ("/tokenize", [1]), ("/detokenize", {"tokens": [10**6]})]:
        assert with_bos.ask(path, body)[0] == 400


def test_props_show_the_defaults_that_apply_and_no_folder(with_bos):
    props, llm = with_bos.ask("/props")[1], with_bos.llm
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], props["total_slots"], props["model_path"]) == (llm.context, llm.parallel, "bos.gguf")
    assert [settings["params"][name] for name in ("temperature", "top_k", "top_p", "n_predict")] == [0.5, 20, 1, -1]
    info = with_bos.ask("/tokenizer_info")[1]
    assert (info["bos_token"], info["chat_template"]) == (
        "<|im_start|>",
        llm.template.source,
    ) and info.items() < props.items()
