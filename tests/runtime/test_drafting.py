"""Drafts change speed alone: not a bit of the logits, the odds of a token, or where a reply ends."""

import collections
import itertools

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.models.inputs import Tokens
from strata_triton.runtime.draft_length import Acceptance, DraftLengthPolicy
from strata_triton.runtime.drafters import NgramDrafter, Proposal
from tests.support.drafts import forced, rig
from tests.support.hybrids import HYBRIDS
from tests.support.internals import checkpoints_of, counters_of, set_drafters
from tests.support.placement import WHOLE, tokens


def check_verify_batches_against_steps(path, ids, start, **options):
    with st.load(path, context=len(ids) - 1, draft="ngram", cpu_share=0, **options) as llm:
        found, counts = forced(rig(llm, ids, wrong=0.25), ids, start), counters_of(llm)
        set_drafters(llm, [])
        assert np.array_equal(found, forced(llm, ids, start))
    assert 0 < counts.accepted < counts.drafted


@pytest.mark.parametrize("options", [{}, {"precision": "exact", "expert_cache": "40KiB"}], ids=str)
@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe", *HYBRIDS])
def test_verify_batches_with_rejections_give_the_bits_of_single_steps(architecture, options, tiny_models):
    check_verify_batches_against_steps(tiny_models(architecture).gguf, tokens(90), 1, spec=8, **options)


@pytest.mark.parametrize("options", [{"kv": "int8"}, {"expert_cache": WHOLE // 5, "ram": WHOLE // 2}], ids=str)
def test_quantized_verify_batches_give_them_too(options, mixed):
    check_verify_batches_against_steps(mixed, tokens(70), 9, spec=8, **options)


def test_the_triton_kernels_give_them_too(tiny_models, triton_device):
    check_verify_batches_against_steps(tiny_models("qwen4exp").gguf, tokens(32), 23, spec=5, device=str(triton_device))


@pytest.fixture
def flash(headed_models):
    return headed_models("qwen4exp").gguf


@pytest.mark.parametrize("draft", ["auto", "mtp", "ngram"])
def test_each_drafter_gives_the_same_reply(draft, flash):
    for sampling in ({"temperature": 0}, {"seed": 5, "top_k": 2}):
        plain, drafted = (
            st.generate(flash, tokens(300), context=360, draft=setting, **sampling) for setting in (None, draft)
        )
        assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, plain.finish_reason)
        assert plain.stats.drafted == 0 and (drafted.stats.drafted > 0 or draft == "auto")


def test_every_way_to_end_holds_inside_a_verify_batch(flash):
    prompt, sampling = tokens(20), {"seed": 3, "repetition_penalty": 1.4, "frequency_penalty": 2, "presence_penalty": 1}
    with st.load(flash, context=39, draft=None) as plain, st.load(flash, context=39, draft="ngram", spec=8) as llm:
        plain.tokenizer.end_tokens = llm.tokenizer.end_tokens = set()
        whole = plain.generate(prompt, **sampling)
        assert len(whole.tokens) == 19 and whole.finish_reason == "length"
        rig(llm, prompt + whole.tokens)
        stops = [llm.tokenizer.decode(whole.tokens[at : at + 2]) for at in range(12)]
        endings = [{}, *({"max_tokens": count} for count in range(1, 12)), *({"stop": stop} for stop in stops)]
        for ending in endings:
            expected, found = (list(model.stream(prompt, **sampling, **ending)) for model in (plain, llm))
            assert [(c.text, c.tokens, c.finish_reason) for c in found] == [
                (c.text, c.tokens, c.finish_reason) for c in expected
            ]
            assert len(prompt) + len(found) - 1 in [len(kept.ids) for kept in checkpoints_of(llm)]
            assert found[-1].stats.accepted == len(found) - 1 - -(-(len(found) - 1) // 8)
        llm.tokenizer.end_tokens = {whole.tokens[5]}
        found = llm.generate(prompt, **sampling)
        assert (found.tokens, found.finish_reason) == (whole.tokens[:5], "stop")


def test_a_next_turn_and_an_interrupting_request_go_on_from_a_verify_batch(flash):
    prompt, greedy = tokens(20), {"temperature": 0, "max_tokens": 30}
    options = {"context": 128, "precision": "exact"}
    with st.load(flash, draft=None, **options) as plain, st.load(flash, draft="mtp", spec=6, **options) as llm:
        first = plain.generate(prompt, **greedy).tokens
        second = plain.generate(prompt + first + [7, 8], **greedy)
        stream = rig(llm, prompt + first + [7, 8] + second.tokens, wrong=0.2).stream(prompt, **greedy)
        found = list(itertools.islice(stream, 11))
        llm.generate(tokens(25, seed=1), max_tokens=9)
        assert [token for chunk in [*found, *stream] for token in chunk.tokens] == first
        again = llm.generate(prompt + first + [7, 8], **greedy)
        assert (again.tokens, again.stats.cached_tokens) == (second.tokens, 49) and again.stats.accepted > 5


def test_sampling_keeps_the_distribution(tiny):
    """Chi-squared on replies of three tokens against transformers' odds, with the likeliest path drafted."""
    prompt, draws, odds = tokens(5), 1500, {(): 1.0}
    for _ in range(3):
        best = {path: tiny.reference(torch.tensor([[*prompt, *path]])).logits[0, -1].topk(3) for path in odds}
        odds = {
            (*path, token): odds[path] * share
            for path, top in best.items()
            for token, share in zip(top.indices.tolist(), (top.values / 0.5).softmax(0).tolist(), strict=True)
        }
    with st.load(tiny.gguf, context=16, draft="ngram", precision="exact") as llm:
        rig(llm, [*prompt, *max(odds, key=odds.get)]).tokenizer.end_tokens = set()
        replies = [llm.generate(prompt, max_tokens=3, top_k=3, temperature=0.5, seed=seed) for seed in range(draws)]
    seen = collections.Counter(tuple(reply.tokens) for reply in replies)
    assert set(seen) <= set(odds) and draws / 10 < sum(reply.stats.accepted for reply in replies) < draws * 0.9
    assert sum((seen[path] - draws * share) ** 2 / (draws * share) for path, share in odds.items()) < 54.05  # p = 0.001


@pytest.mark.parametrize(
    ("sequence", "drafts"),
    [
        ([1, 2, 3], None),
        ([5], None),
        ([4, 9, 8, 4], [9]),
        ([1, 2, 3, 7, 7, 0, 3, 5, 1, 2, 3], [7, 7, 0]),  # the longest match, not the latest
        ([1, 2, 8, 1, 2, 9, 0, 1, 2], [9, 0]),  # of equal ones the latest
        ([6, 7, 6, 7, 6, 7], [6, 7, 6, 7]),
    ],
)
def test_ngram_drafts(sequence, drafts):
    ids = np.array(sequence + [sequence[-1]] * 8, np.int32)
    last, prepared = Tokens(ids, len(sequence) - 1, len(sequence), None), NgramDrafter()
    if last.start:
        prepared.prepare(last._replace(start=max(last.start - 3, 0), end=last.start))
    for drafter in (NgramDrafter(), prepared):
        proposal = drafter.propose(last)
        assert (proposal and proposal.drafts) == drafts


def test_prepared_ngram_drafts_are_those_of_a_plain_search():
    rng, drafter = np.random.default_rng(0), NgramDrafter()
    text, ids, position = rng.integers(3, size=200).tolist(), np.zeros(208, np.int32), 6
    while position < len(text):
        ids[: position + 1] = text[: position + 1]
        matched, source = max(
            (length, end)
            for end in range(position)
            for length in range(min(end + 1, 8) + 1)
            if text[end + 1 - length : end + 1] == text[position + 1 - length : position + 1]
        )
        proposal = drafter.propose(Tokens(ids, position, position + 1, None))
        assert (proposal.drafts if proposal else []) == (text[source + 1 : position + 1] * 8)[:matched]
        accepted = int(rng.integers(4))  # the drafts after them are wrong
        ids[position + 1 : position + 4] = (text[position + 1 : position + 1 + accepted] + [7] * 3)[:3]
        drafter.prepare(Tokens(ids, position, position + 4, None))
        position += 1 + accepted


@pytest.mark.parametrize(
    ("chance", "growth", "missing", "best"),
    [(0.0, 0.1, 0, {0}), (0.95, 0.1, 0, {3}), (0.75, 1.0, 0, {0}), (0.6, 0.33, 0, {1, 2}), (0.6, 0.1, 3, {0})],
)
def test_the_policy_finds_the_best_length(chance, growth, missing, best):
    policy, acceptance, rng, chosen = DraftLengthPolicy(4, 0.25), Acceptance(), np.random.default_rng(0), []
    proposal = Proposal("head", [1, 1, 1])
    for step in range(600):
        _, drafts = policy.choose([acceptance.expected(proposal, 3)], 1, 1.0, 0.0, explores=step % 24 == 0)
        pace = 100 if step == 0 else 1 + 2 * np.exp(-step / 60)  # a compiler, and then a cache that warms up
        misses = missing * rng.poisson(4 * (1 + drafts)) / 4
        policy.note_step(1 + drafts, pace * (1 + growth * drafts) * rng.uniform(0.85, 1.15) + misses, misses)
        acceptance.note(proposal, (rng.random(1 + drafts) < chance).tolist())
        chosen.append(drafts)
    assert np.isin(chosen[200:], list(best)).mean() > 0.75


def test_drafts_end_where_the_head_is_unsure():
    policy, acceptance, rng = DraftLengthPolicy(4, 0.15), Acceptance(), np.random.default_rng(0)
    chances = {"sure": 0.95, "unsure": 0.05}
    for grade in rng.choice(list(chances), 200):
        acceptance.note(Proposal("head", [1], [grade]), [rng.random() < chances[grade]])
    for _ in range(4):
        policy.note_step(1, 1.0)
    for sure in range(4):
        proposal = Proposal("head", [1, 1, 1], ["sure"] * sure + ["unsure"] + ["sure"] * 2)
        assert policy.choose([acceptance.expected(proposal, 3)], 1, 1.0, 0.0, explores=False)[1] == sure


@pytest.mark.parametrize("explores", [False, True])
def test_slow_plain_steps_make_no_case_for_hopeless_drafts(explores):
    policy = DraftLengthPolicy(4, 0.12)
    for rows, seconds in [(1, 1.0)] * 4 + [(2, 1.0), (1, 2.0), (1, 2.0)]:
        policy.note_step(rows, seconds)
    assert policy.choose([[0.0, 0.0, 0.0]], 1, 1.0, 0.0, explores) == (0, 0)
    assert policy.choose([[0.5, 0.7, 0.8]], 1, 1.0, 0.0, explores)[1] > 0


def test_auto_gives_up_on_a_drafter_and_comes_back(tiny):
    ids = tokens(400)
    with st.load(tiny.gguf, context=400) as llm:
        rig(llm, [token + (at < 200) for at, token in enumerate(ids)])
        forced(llm, ids[:200], 5)
        assert counters_of(llm).drafted == 0
        forced(llm, ids, 200)
        assert counters_of(llm).accepted > 80


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        *[("spec", value, "from 1 to 8") for value in (0, 9, 2.0, True)],
        *[("draft", value, "'mtp', 'ngram'") for value in ("ngrams", "", 1, False, "absent.gguf")],
        *[("cpu_share", value, "'auto' or a number from 0 to 1") for value in (-0.1, 2, "half", "nan", True, [1])],
        ("verify_pipe", 0, "True or False"),
    ],
)
def test_a_wrong_option(keyword, value, message):
    with pytest.raises(st.StrataError, match=f"{keyword} must be .*{message}"):
        st.load("absent.gguf", **{keyword: value})
