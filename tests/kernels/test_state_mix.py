"""The mix over states, the short convolutions and the clipped heads, beyond the standard checks' shapes."""

import numpy as np
import pytest
import torch

from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.clipped_heads import ClippedHeads, Projections
from strata_triton.kernels.hybrids import Convolution, ring_slots
from strata_triton.kernels.parity.activations import random_branch
from strata_triton.kernels.parity.check import moved, normal
from strata_triton.kernels.parity.memory import SampleSequences, sample_cache
from strata_triton.kernels.parity.state_mix import ClipHeads, ConvolveBranch, MixStates, Projected
from strata_triton.kernels.scaled import Results
from strata_triton.kernels.sequences import PAGE, Region
from strata_triton.kernels.state_mix import LoopControl, Mix, Slots, States

WIDTH, RANK, TAPS, TOP_K = 96, 8, 4, 2
RING = Region(0, (ring_slots(TAPS - 1), WIDTH))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "check",
    [
        ConvolveBranch(40, 8),
        MixStates(64, 3, torch.float32, has_queries=False),
        MixStates(96, 1, torch.float32, 2, (3, 2), rank=70, is_decode=True),
        MixStates(160, 3, torch.float32, rank=5, most=(8, 4)),
        MixStates(96, 1, torch.float16, 8),
        ClipHeads(6, 3, 24, 5, 2, torch.float32, coded=False, has_window=False, has_token_taps=True, is_decode=False),
        ClipHeads(3, 1, 32, 16, 8, torch.float32, coded=False, has_window=True, has_token_taps=False, is_decode=True),
        Projected((("Q4_0", 20, 23, 3), ("F32", 3, 3, 0)), 96, True),
    ],
    ids=repr,
)
def test_uneven_shapes_match_the_reference(check, triton_device):
    assert check.run(triton_device).fault == ""


def controlled_mix(rng):
    down, up = normal(rng, 3, 2 * WIDTH, RANK) / WIDTH**0.5, normal(rng, 3, 2, WIDTH, RANK) / RANK**0.5
    return Mix(normal(rng, 3, WIDTH), normal(rng, 3, WIDTH), 1e-6, LoopControl(normal(rng, 3, WIDTH), down, up))


def test_drafts_get_the_bits_of_single_steps_whatever_was_rejected(rng, device):
    """The first sequence starts at position 0 over a ring of NaN. Each single step has wrong drafts after its token."""
    stored, x, branch = normal(rng, 4, 7, WIDTH), normal(rng, 7, WIDTH), random_branch(rng, 7, WIDTH, 3, TOP_K)
    convolution, mix = Convolution(normal(rng, TAPS, WIDTH), RING), controlled_mix(rng)
    history = torch.full((2, *RING.shape), torch.nan, device=device)

    def step(start, rows):
        sequences = SampleSequences.of([(start, len(rows) - 1), (0, 1)], RING.end).copied_to(device)
        sequences.states(RING).copy_(history)
        routes = branch.results.values.unflatten(0, (-1, TOP_K))[rows].flatten(0, 1)
        part = branch._replace(
            results=Results(routes), ids=branch.ids[rows], routing_weights=branch.routing_weights[rows]
        )
        given = [moved(value, device) for value in (States(stored[:, rows], x[rows]), part, convolution, mix)]
        total, inputs = kernels_for(device).mix_states(*given, Slots(2, 2, 0, 2, 2), sequences, 1)
        history.copy_(sequences.states(RING))
        return torch.cat([total, *inputs], 1).cpu()

    singly = torch.stack([step(token, [token, *[6] * 7, 0])[0] for token in range(6)])
    assert singly.isfinite().all() and torch.equal(step(0, list(range(7)))[:6], singly)


def test_a_mix_follows_its_formula_when_one_state_takes_all_the_weight(rng, device):
    """Scores of several hundred would overflow a softmax without its maximum."""
    stored = torch.nn.functional.rms_norm(normal(rng, 6, 1, WIDTH), [WIDTH])
    mix = Mix(50 * stored[[0, 5, 3], 0], torch.ones(3, WIDTH), 1e-6)
    given = [moved(value, device) for value in (States(stored, None), normal(rng, 1, WIDTH), None, mix)]
    _, inputs = kernels_for(device).mix_states(*given, Slots(6), SampleSequences.of([(0, 1)]).copied_to(device))
    assert torch.allclose(torch.stack(inputs).cpu(), stored[[0, 5, 3]], atol=1e-5)


def test_nan_in_a_branch_reaches_only_its_own_tokens_inputs(rng, device):
    branch = normal(rng, 3, WIDTH)
    branch[1, 5] = torch.nan
    given = [
        moved(value, device) for value in (States(normal(rng, 4, 3, WIDTH), None), branch, None, controlled_mix(rng))
    ]
    sequences = SampleSequences.of([(0, 3)]).copied_to(device)
    inputs = torch.stack(kernels_for(device).mix_states(*given, Slots(2, 2, 0, 2, 2), sequences)[1])
    assert inputs[:, 1].isnan().all() and inputs[:, [0, 2]].isfinite().all()


def test_the_history_of_keys_may_lie_apart_from_their_cache(rng, device):
    """As it does while a long chunk works in a longer ring. The only tap is that of the token before."""
    size, cache = 32, sample_cache(1, 32, torch.float32)
    ring, taps = Region(0, (2, ring_slots(1), size)), torch.zeros(2, 2, size)
    taps[:, 0] = 1
    heads = ClippedHeads(torch.ones(1, size), torch.ones(1, 4), 1e3, 1e3, 0.0, 1.0, taps, 0.0, ring, 1e-6)
    sequences = SampleSequences.of([(PAGE - 1, 20)], page_bytes=cache.values.end).copied_to(device)
    history = SampleSequences.of([(PAGE - 1, 20)], ring.end).with_states(rng)
    queries, keys = normal(rng, 20, 2 * size + 4), normal(rng, 20, size)
    expected = torch.cat([history.states(ring)[0, 0, (PAGE - 2) % ring.shape[1]][None], keys[:-1]])
    projected = Projections(queries.to(device), keys.to(device), keys.to(device))
    kernels_for(device).clip_and_cache(projected, moved(heads, device), cache, sequences, history.copied_to(device))
    (run,) = (on_host := moved(sequences, torch.device("cpu"))).all_runs()
    assert on_host.lengths == (20,) and torch.equal(cache.read(run, run.end, run.start)[0][0], expected)
