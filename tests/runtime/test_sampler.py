from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import strata_triton as st
from strata_triton.kernels.backend import kernels_for, runs_triton
from strata_triton.kernels.reference import sampling as reference
from strata_triton.kernels.sampling import POSITION
from strata_triton.models.inputs import Tokens
from strata_triton.models.layers.base import Backend
from strata_triton.options import Filters, Sampling
from strata_triton.runtime.batch_sampler import BatchSampler
from strata_triton.runtime.sampler import Sampler, settings_of


def sample(device, logits, requests, kernels=None):
    """Each request is its options, its prompt, its reply so far and its drafts. All rows have the same logits."""
    sequences, runs = [], []
    for options, prompt, reply, drafts in requests:
        ids = [*prompt, *reply]
        sequences.append(SimpleNamespace(sampler=Sampler(options, len(prompt)), ids=ids))
        runs.append(Tokens(np.int32([*ids, *drafts]), len(ids) - 1, len(ids) + len(drafts), None))
    backend, rows = Backend(kernels or kernels_for(device), device, False, None), sum(r.end - r.start for r in runs)
    sampler = BatchSampler(backend, rows, len(logits), "not finite")
    sampler.logits[:] = torch.from_numpy(logits)
    sampler.launch(sequences, runs)
    st.device.synchronize(device)
    return sampler.results()


def tokens_of(rows):
    return [row.token for row in rows]


def expected_distribution(logits, options, prompt):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty),
        transformers.TemperatureLogitsWarper(options.temperature),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
        transformers.TopPLogitsWarper(options.top_p),
        transformers.MinPLogitsWarper(options.min_p),
    ]
    scores = torch.from_numpy(logits)[None].double()
    return transformers.LogitsProcessorList(steps)(torch.tensor([prompt]), scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"temperature": 2.0},
        {"top_k": 3},
        {"top_k": 40, "temperature": 3.0},
        {"top_k": 10**6},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"top_k": 9, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(keywords, device):
    """The draws differ in their seed or in their position."""
    logits, draws = 3 * np.random.default_rng(0).standard_normal(2000, np.float32), 3000
    prompt = [int(logits.argmax()), int(logits.argmin())]
    expected = expected_distribution(logits, Filters(**keywords), prompt)
    if device.type == "cpu" and runs_triton(device):  # the interpreter is too slow, so it must equal the reference
        requests = [(Sampling(seed=seed, **keywords), prompt, [], prompt[:1]) for seed in range(3)]
        assert sample(device, logits, requests) == sample(device, logits, requests, reference)
        return
    requests = [(Sampling(seed=seed, **keywords), prompt, [], prompt[:1] * 49) for seed in range(draws // 50)]
    tokens = tokens_of(sample(device, logits, requests))
    counts = np.bincount(tokens, minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected * (1 - expected)) + 2).all()


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),  # 4, then 2.5 for good
        ({"frequency_penalty": 0.8}, [0, 0, 1, 0, 1]),  # 4, 3.2, 2.4, 1.6 against 3, 2.2
        ({"repetition_penalty": 5}, [1, 2, 0, 0, 0]),  # token 0 is in the prompt
    ],
)
def test_penalties(keywords, expected, device):
    logits, options = np.float32([4, 3, 1]), Sampling(temperature=0, **keywords)
    one_by_one = [(options, [0], expected[:count], []) for count in range(len(expected))]
    as_drafts = options, [0], expected[:1], expected[1:-1]
    assert tokens_of(sample(device, logits, [*one_by_one, as_drafts])) == expected + expected[1:]


def test_rejected_drafts_leave_no_penalty():
    options = Sampling(repetition_penalty=2, frequency_penalty=1, logit_bias={7: 3})
    drafting, plain = Sampler(options, 2), Sampler(options, 2)
    drafting.edits([1, 2, 2], [7, 9, 2])
    (found,), (expected,) = (sampler.edits([1, 2, 2, 7, 4], []) for sampler in (drafting, plain))
    assert dict(zip(found.tokens, found.values.tolist(), strict=True)) == {
        1: [0, 2, 0], 2: [0, 2, 1], 7: [3, 2, 1], 4: [0, 2, 1]
    }  # fmt: skip
    assert np.array_equal(found.values, expected.values)


@pytest.mark.filterwarnings("error:::strata_triton")
@pytest.mark.parametrize("keywords", [{"temperature": 1e-300, "top_p": 0.5}, {"top_k": 1, "temperature": 1e20}])
def test_extremes_are_greedy(keywords, device):
    assert tokens_of(sample(device, np.float32([-1e30, 7, 3]), [(Sampling(**keywords), [0], [], [])])) == [1]


def test_logprobs_come_before_the_bias_and_only_where_they_are_asked(device):
    logits, greedy = np.float32([1, 3, 2, 0]), {"temperature": 0, "logit_bias": {3: 9}}
    requests = [(Sampling(logprobs=count, **greedy), [0], [], []) for count in (None, 2, None, 0)]
    expected = torch.from_numpy(logits).log_softmax(0).tolist()
    first, two, third, none = (row.logprobs for row in sample(device, logits, requests))
    assert (first, third, none.best, two.token, list(two.best)) == (None, None, {}, 3, [1, 2])
    assert [none.logprob, two.logprob, *two.best.values()] == pytest.approx([expected[at] for at in (3, 3, 1, 2)])


def test_the_noise_is_gumbel_in_its_tail_and_independent_between_positions():
    settings, tokens = settings_of(Sampling(), seed=1), np.arange(1 << 18)
    rows = []
    for settings[POSITION] in range(8):
        rows.append(reference._noise(settings, tokens))
    for bound in (-2, 0, 3, 7, 10):
        chance, count = 1 - np.exp(-np.exp(-bound)), 8 * len(tokens)
        assert abs((np.stack(rows) > bound).sum() - count * chance) < 4 * np.sqrt(count * chance * (1 - chance))
    shifted = np.corrcoef([*rows, np.roll(rows[0], 1)])
    assert np.abs(shifted - np.eye(9)).max() < 4 / np.sqrt(len(tokens))


@pytest.mark.parametrize("spread", [0, 0.3, 3])
def test_the_cpu_leaves_out_only_tokens_that_cannot_win(spread):
    logits = spread * np.random.default_rng(0).standard_normal(40_000, np.float32)
    requests = [(Sampling(seed=seed, temperature=2), [0], [], []) for seed in range(20)]
    noises = [reference._noise(settings_of(options, options.seed), np.arange(40_000)) for options, *_ in requests]
    assert tokens_of(sample(torch.device("cpu"), logits, requests)) == [(logits + 2 * g).argmax() for g in noises]
