"""`prompt_logprobs`, against transformers."""

import pytest
import torch

import strata_triton as st

START = list(range(40, 140))


def check(out, ids, reference, alternatives):
    rows = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    assert [entry.token for entry in out.prompt_logprobs] == ids[1:]
    found = [value for entry in out.prompt_logprobs for value in (entry.logprob, *entry.best.values())]
    expected = torch.cat([rows.gather(1, torch.tensor(ids[1:])[:, None].long()), rows.topk(alternatives).values], 1)
    assert found == pytest.approx(expected.flatten().tolist(), abs=2e-4)
    for row, entry in zip(rows, out.prompt_logprobs, strict=True):
        assert list(entry.best.values()) == pytest.approx(row[list(entry.best)].tolist(), abs=2e-4)


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_scores_are_whole_whatever_the_prefix_cache_holds(architecture, tiny_models):
    def cached(ids, alternatives):
        out = llm.generate(ids, prompt_logprobs=alternatives, max_tokens=1)
        check(out, ids, tiny.reference, alternatives)
        return out.stats.cached_tokens

    tiny = tiny_models(architecture)
    with st.load(tiny.gguf, device="cpu", precision="exact", prefill=32) as llm:
        assert llm.generate([*START, 5], max_tokens=0).prompt_logprobs == []
        assert cached([*START, 5], 2) == 0, "that request has left no scores"
        assert cached([*START, 6, 7], 2) > 90 and cached([*START, 8], 0) > 90 and cached([*START, 6, 7], 1) == 101
        assert cached([*START, 6, 7], 3) == 0, "it wants more alternatives than were kept"
        assert cached([9], 1) == 0

        prompts = [[3, *START, *ending] for ending in ([5], [6, 7], [5], [5, 8], [9])]
        outs = llm.generate_batch(prompts, prompt_logprobs=1, max_tokens=0)
        for out, ids in zip(outs, prompts, strict=True):
            check(out, ids, tiny.reference, 1)
        assert all(out.stats.cached_tokens >= len(START) for out in outs[1:])


def test_they_come_in_the_first_chunk_and_change_no_token(tiny, device):
    with st.load(tiny.gguf, device=str(device), precision="exact", context=16) as llm:
        first, *others = llm.stream(START[:12], prompt_logprobs=2, seed=0)
        check(first, START[:12], tiny.reference, 2)
        assert not any(chunk.prompt_logprobs for chunk in others)
        assert [token for chunk in (first, *others) for token in chunk.tokens] == llm.generate(
            START[:12], seed=0
        ).tokens
        check(llm.generate(START[:16], prompt_logprobs=0), START[:16], tiny.reference, 0)
