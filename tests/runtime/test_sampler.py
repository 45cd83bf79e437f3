import numpy as np
import pytest
import torch
import transformers

from strata_triton.options import Sampling
from strata_triton.runtime.sampler import Sampler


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
def test_the_distribution_is_that_of_transformers(keywords):
    logits, draws = 3 * np.random.default_rng(0).standard_normal(2000, np.float32), 3000
    prompt = [int(logits.argmax()), int(logits.argmin())]
    expected = expected_distribution(logits, Sampling(**keywords), prompt)
    tokens = [Sampler(Sampling(seed=seed, **keywords), prompt).sample(logits) for seed in range(draws)]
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
def test_penalties(keywords, expected):
    logits = np.float32([4, 3, 1])
    sample = Sampler(Sampling(temperature=0, **keywords), [0]).sample
    assert [sample(logits) for _ in expected] == expected
    assert logits.tolist() == [4, 3, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keywords", [{"temperature": 1e-300}, {"top_k": 1, "temperature": 1e20}])
def test_extremes_are_greedy(keywords):
    assert Sampler(Sampling(**keywords), []).sample(np.float32([-1e30, 7, 3])) == 1
