"""The paged KV cache: shared pages, swapping, the room that it borrows from the experts, and the cache's bound."""

import itertools

import numpy as np
import pytest

import strata_triton as st
from strata_triton.runtime import kv_cache
from strata_triton.runtime.planner import plan
from strata_triton.runtime.planner.plan import Plan
from tests.support.batching import recite, steps_in, watch_batches
from tests.support.graphs import pretend_graphs
from tests.support.internals import cache_of, check_slot_table, check_tiers, plan_of, prefix_cache_of, runner_of
from tests.support.placement import WHOLE, tokens

EXACT = {"precision": "exact", "context": 256, "prefill": 64}
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    monkeypatch.setattr(kv_cache, "_EXTENT_PAGES", 2)
    monkeypatch.setattr(plan, "_SHORT_CHAT", 16)


@pytest.fixture(params=["qwen3moe", "qwen4exp"])
def model(request, tiny_models):
    return tiny_models(request.param).gguf


def prefilled(batches):
    return sum(batch for batch in batches if isinstance(batch, int))


def test_memory_is_taken_as_it_is_used(model):
    with st.load(model, **EXACT) as llm:
        kv, swap = runner_of(llm).kv_cache, prefix_cache_of(llm).pager.swap
        assert (kv.slots, len(kv.states), swap.size) == (2, 1, 0)
        llm.generate_batch([tokens(60), tokens(20, 1)], **GREEDY)
        assert 6 <= kv.slots <= 8 and kv.size < plan_of(llm).kv_limit / 4 and swap.size < swap.limit / 100


@pytest.mark.parametrize("own", [0, 10], ids=["the same prompt", "the same start"])
def test_requests_that_arrive_together_share_their_start(own, model, monkeypatch):
    prompts = [tokens(130) + tokens(own, seed) for seed in range(1, 5)]
    with st.load(model, **EXACT) as llm, st.load(model, **EXACT) as other:
        batches = watch_batches(llm, monkeypatch)
        replies = llm.generate_batch(prompts, **GREEDY)
        assert prefilled(batches) == 130 + 4 * own and runner_of(llm).kv_cache.slots <= 8 + 4 * 2 + 2
        assert [reply.tokens for reply in replies] == [other.generate(prompt, **GREEDY).tokens for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [0] + [130 if own else 129] * 3


@pytest.mark.parametrize("prefix_cache", [None, 0], ids=["swapped", "prefilled again"])
def test_when_pages_run_out_a_sequence_waits_and_goes_on(prefix_cache, model, monkeypatch):
    monkeypatch.setattr(Plan, "kv_limit", property(lambda plan: plan.kv_bytes + 2 * plan.needs.layout.state_bytes))
    texts = [tokens(120, seed) for seed in range(3)]
    with st.load(model, **EXACT | {"context": 128}, prefix_cache=prefix_cache, draft=None) as llm:
        batches = watch_batches(llm, monkeypatch)
        together = recite(llm, texts, 9)
        assert max(map(len, steps_in(batches))) == 3 and (prefilled(batches) == 9 + 10 + 11) == (prefix_cache is None)
        assert runner_of(llm).kv_cache.size <= plan_of(llm).kv_limit
        for index, text in enumerate(texts):
            error = np.abs(together[index] - recite(llm, [text], 9 + index)[0]).max()
            assert error == 0 if prefix_cache is None else error < 5e-5


@pytest.mark.parametrize("ram", [WHOLE, WHOLE // 2], ids=["RAM", "the file"])
def test_pages_borrow_the_experts_slots_and_give_them_back(ram, mixed, monkeypatch):
    pretend_graphs(monkeypatch)
    monkeypatch.setattr(Plan, "kv_loan", property(lambda plan: plan.expert_bytes // 2 * bool(plan.pools)))
    monkeypatch.setattr(Plan, "kv_loan_for", lambda plan, size: min(max(size - plan.least_kv_bytes, 0), plan.kv_loan))
    options, texts = {"context": 128, "prefill": 40, "short_read": 0, "draft": None}, [tokens(110), tokens(90, 1)]
    with st.load(mixed, **options) as resident:
        expected = recite(resident, texts, 70)
    with st.load(mixed, expert_cache=WHOLE // 2, ram=ram, cpu_share=0, **options) as llm:
        cache = cache_of(llm)
        assert cache.withheld_bytes == 0
        assert all(map(np.array_equal, recite(llm, texts, 70), expected)) and cache.withheld_bytes > 0
        taken = cache.table.slots.cpu().numpy()
        assert cache.addresses(taken[taken >= 0]).all()
        llm.generate([7], max_tokens=31, logit_bias={5: 100})
        llm.generate([8], max_tokens=9, logit_bias={5: 100})
        prefix_cache_of(llm).trim()
        assert cache.withheld_bytes == 0
        check_slot_table(llm)
        check_tiers(llm)
        assert all(map(np.array_equal, recite(llm, texts, 70), expected))


def test_conversations_with_side_requests_are_reused_within_the_bound(model):
    """There is room for the pages of one round, and for two checkpoints of each request."""
    with st.load(model, **EXACT) as llm:
        layout = plan_of(llm).needs.layout
    size = 12 * (11 * layout.page_bytes + 2 * layout.state_bytes)
    talks, seeds, reused, possible = [tokens(150, seed) for seed in range(6)], itertools.count(10), 0, 0
    with st.load(model, prefix_cache=size, device="cpu", **EXACT) as llm:
        for turn, talk in itertools.product(range(4), talks):
            possible += (len(talk) - 6 - 8) * (turn > 0)  # up to the last turn's checkpoint
            talk += tokens(5, next(seeds))
            reply = llm.generate(talk, **GREEDY)
            talk, reused = talk.extend(reply.tokens), reused + reply.stats.cached_tokens
            llm.generate(tokens(140, next(seeds)), **GREEDY)
            assert prefix_cache_of(llm).pager.swap.size <= size
        assert prefix_cache_of(llm).pager.swap.size > 0.8 * size
    assert reused >= possible


def test_the_second_conversation_reuses_the_first_ones_system_message(tiny_models):
    system = {"role": "system", "content": "the quick brown fox " * 5}
    with st.load(tiny_models("qwen4exp").gguf, **EXACT | {"context": 2048}) as llm:
        llm.generate([system, {"role": "user", "content": "one " * 20}], **GREEDY)
        reply = llm.generate([system, {"role": "user", "content": "two"}], **GREEDY)
        assert reply.stats.cached_tokens == len(
            llm.tokenizer.encode(f"<|im_start|>system\n{system['content']}<|im_end|>")
        )


def test_random_batches_with_little_room_give_the_replies_of_a_fresh_start(model, monkeypatch):
    monkeypatch.setattr(Plan, "kv_limit", property(lambda plan: plan.kv_bytes + 2 * plan.needs.layout.state_bytes))
    rng, seen, options = np.random.default_rng(0), [tokens(30)], EXACT | {"context": 160, "draft": "ngram"}
    with (
        st.load(model, prefix_cache=300_000, parallel=3, **options) as llm,
        st.load(model, prefix_cache=0, **options) as oracle,
    ):
        for _ in range(12):
            bases = [seen[-rng.integers(1, min(len(seen), 6) + 1)] for _ in range(4)]
            prompts = [
                (base[: len(base) - rng.integers(3) * 9] + tokens(rng.integers(1, 50), rng.integers(99)))[:120]
                for base in bases
            ]
            sampling = {"max_tokens": int(rng.integers(1, 40)), "temperature": 0}
            for prompt, reply in zip(prompts, llm.generate_batch(prompts, **sampling), strict=True):
                assert reply.tokens == oracle.generate(prompt, **sampling).tokens
                seen.append(prompt + reply.tokens)
            assert runner_of(llm).kv_cache.size <= plan_of(llm).kv_limit
            assert prefix_cache_of(llm).pager.swap.size <= 300_000
