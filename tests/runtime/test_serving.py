"""The choice of who serves a decode step's misses, on made-up machines."""

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels.slot_table import SHARE, WHOLE, Serving
from strata_triton.runtime.experts.rates import Rates
from strata_triton.runtime.experts.serving import ServingChooser
from tests.support.cards import SMALL
from tests.support.internals import cache_of, experts_of, runner_of
from tests.support.placement import USED
from tests.support.placement import WHOLE as BYTES

SECONDS = {Serving.KERNELS: 4e-3, Serving.HOST: 5.5e-3, Serving.SHARED: 8e-3}


def run(chooser, fetch, compute, misses=100, cold_odds=0.0, steps=600):
    """Return the way that most of the later steps take, on a machine with these true rates."""
    rng, ways = np.random.default_rng(0), []
    for _ in range(steps):
        ways.append(way := chooser.choose())
        count, share = rng.poisson(misses), chooser.split.share / WHOLE * (way is Serving.SHARED)
        seconds = SECONDS[way] + count * max((1 - share) * fetch, share * compute) * rng.normal(1, 0.1)
        chooser.note(way, seconds, count, rng.random() < cold_odds)
        chooser.note_cpu(round(share * count) * compute, round(share * count))
    return max(Serving, key=ways[steps // 2 :].count)


@pytest.mark.parametrize(
    ("fetch", "compute", "misses", "cold_odds", "best"),
    [
        (35e-6, 50e-6, 100, 0, Serving.KERNELS),  # a wide bus
        (150e-6, 50e-6, 100, 0, Serving.SHARED),  # a narrow one
        (150e-6, 50e-6, 10, 0, Serving.KERNELS),  # nearly all are cached
        (35e-6, 50e-6, 50, 0.05, Serving.KERNELS),  # a few experts are on the disk
        (35e-6, 50e-6, 50, 0.8, Serving.HOST),  # many are
    ],
)
def test_the_fastest_way_is_taken(fetch, compute, misses, cold_odds, best):
    chooser = ServingChooser(SECONDS, 48, Rates(fetch, compute, True), "auto")
    assert run(chooser, fetch, compute, misses, cold_odds) is best


def test_the_share_is_refined_while_running():
    chooser = ServingChooser(SECONDS, 48, Rates(150e-6, 25e-6, True), "auto")
    assert chooser.split.share == round(WHOLE * 6 / 7)
    assert run(chooser, 150e-6, 150e-6) is Serving.SHARED and chooser.split.share == WHOLE // 2
    assert run(chooser, 150e-6, 1e-2) is Serving.KERNELS, "another program has taken the cores"
    assert run(chooser, 150e-6, 50e-6, steps=12_000) is Serving.SHARED, "and has given them back"


def test_a_given_share_stays_and_a_wider_bus_gets_more_background_copies():
    slow, fast = (ServingChooser({Serving.SHARED: 8e-3}, 48, Rates(fetch, 1e-4, True), 0.25) for fetch in (1, 35e-6))
    run(fast, 35e-6, 1e-6)
    assert fast.split.share == WHOLE // 4 and 0 < slow.split.allowance < fast.split.allowance


@pytest.mark.parametrize(("fetch", "compute"), [(107, 45), (37, 50), (37, 200)])
def test_a_layers_misses_are_split_so_that_the_slower_side_ends_soonest(fetch, compute, mixed):
    split = ServingChooser(SECONDS, 48, Rates(fetch, compute, True), "auto").split
    with st.load(mixed, expert_cache=BYTES // 2, ram=2 * BYTES, **SMALL) as llm:
        cache = cache_of(llm)
        for misses in range(1, 8):
            experts_of(llm).empty_cache()
            cache.table.counters[SHARE:] = torch.tensor(split)
            ids = (torch.arange(4 * USED, dtype=torch.int32, device=cache.table.counters.device) % misses).view(4, -1)
            runner_of(llm).backend.kernels.admit(ids, cache.table, cache.layer_slots[0], Serving.SHARED)
            best = min(range(misses + 1), key=lambda fetched: max(fetched * fetch, (misses - fetched) * compute))
            assert cache.table.missed[1] == best
