"""A model without experts: its options, its commands and its MTP head."""

import json
import math

import pytest
import torch

import strata_triton as st
from tests.support.internals import plan_of
from tests.support.placement import tokens


@pytest.fixture
def dense(tiny_models):
    return tiny_models("qwen35")


def test_the_options_for_experts_cost_one_warning(dense, tmp_path, learning, caplog):
    options, sampling = {"device": "cpu", "context": 64, "parallel": 1}, {"max_tokens": 4, "temperature": 0}
    expected = st.generate(dense.gguf, tokens(20), **options, **sampling)
    caplog.clear()
    options |= {"expert_cache": 1, "ram": 0, "resident_experts": True, "cpu_share": 1, "short_read": 4}
    options |= {"expert_profile": tmp_path / "absent.json", "save_expert_profile": tmp_path / "hot.json"}
    found = st.generate(dense.gguf, tokens(20), helpers=["cpu@1GiB"], peer="cpu@1GiB", **options, **sampling)
    assert found.tokens == expected.tokens and found.stats.expert_hits == found.stats.expert_misses == 0
    assert caplog.messages == [
        "the model has no experts, so these options do nothing: "
        "expert_cache, resident_experts, expert_profile, save_expert_profile, helpers, peer"
    ]
    assert not (tmp_path / "hot.json").exists() and not learning.exists()


def test_its_head_drafts_without_changing_the_reply(headed_models):
    replies = []
    for draft in (None, "mtp"):
        with st.load(headed_models("qwen35").gguf, precision="exact", context=64, draft=draft) as llm:
            assert (plan_of(llm).needs.draft_bytes > 0) == bool(draft)
            replies.append(llm.generate_batch([tokens(20), tokens(9, 1)], max_tokens=12, seed=1))
    assert [reply.tokens for reply in replies[0]] == [reply.tokens for reply in replies[1]]
    assert all(reply.stats.drafted for reply in replies[1])


def test_the_commands(dense, call, tmp_path):
    code, out, _ = call("plan", dense.gguf, "--vram", "8GiB")
    assert code == 0 and "dense weights" in out and "experts" not in out
    assert json.loads(call("plan", dense.gguf, "--json")[1])["experts"] == 0
    code, out, _ = call("inspect", dense.gguf)
    assert code == 0 and "qwen35" in out and "experts" not in out

    flags = ["--prompt", 9, "--settle", 0, "--decode", 2]
    result = json.loads(call("bench", dense.gguf, *flags, "--json")[1])
    assert result["decode_tok_s"] > 0 and result["decode_hits"] is None
    assert "decode" in (out := call("bench", dense.gguf, *flags)[1]) and "hits" not in out

    (text := tmp_path / "text.txt").write_text("the quick brown fox naps")
    with st.load(dense.gguf, context=64) as llm:
        ids = torch.tensor(llm.tokenizer.encode(text.read_text()))
    loss = torch.nn.functional.cross_entropy(dense.reference(ids[None, :-1]).logits[0], ids[1:])
    out = call("perplexity", dense.gguf, text, "--precision", "exact", "--context", 64)[1]
    assert float(out.split()[1]) == pytest.approx(math.exp(loss), 1e-4)

    code, _, err = call("autotune", dense.gguf)
    assert code == 2 and "no routed experts" in err
