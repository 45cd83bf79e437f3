"""Every wait between the streams of two cards is there."""

import contextlib

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.experts import transport
from tests.conftest import BEST
from tests.support.cards import SMALL, delay, sized, split_short_chunks
from tests.support.internals import prefill_then_decode, side_streams
from tests.support.placement import WHOLE, tokens
from tests.support.two_cards import TwoCards

OPTIONS = SMALL | {"expert_cache": WHOLE // 4, "ram": 0, "prefill": 48, "draft": None}


def with_a_helper(model, device, direct):
    helpers = [sized(model, device, "helper", WHOLE // 3, **OPTIONS)]
    return OPTIONS | {"device": str(device), "helpers": helpers, "direct_copies": direct}


def work(llm, seed=0):
    """A chunk in micro-batches, a whole one, and two steps."""
    return prefill_then_decode(llm, tokens(60, seed), 2)


@contextlib.contextmanager
def on_stand_ins(model, direct, monkeypatch):
    monkeypatch.setattr(transport, "STAGED_BYTES", 30_000)
    options = with_a_helper(model, "cpu", direct)
    with TwoCards(monkeypatch) as cards, st.load(model, **options) as llm:
        yield cards, llm


@pytest.mark.parametrize("direct", [True, False])
def test_two_stand_in_devices_find_no_fault(direct, mixed, monkeypatch):
    with on_stand_ins(mixed, direct, monkeypatch) as (cards, llm):
        work(llm)
    assert cards.faults == set()
    assert cards.launches["fetch", 0] and {card for _, card in cards.launches} == {0}


def test_they_would_find_a_missing_wait(mixed, monkeypatch):
    with on_stand_ins(mixed, False, monkeypatch) as (cards, llm):
        for name, stream in side_streams(llm).items():
            if name.endswith("home 1"):
                cards.heedless, cards.faults = stream._stream, set()
                llm.logits(tokens(12))
                assert any("does not wait" in fault for fault in cards.faults), name
        cards.heedless, cards.faults = None, set()
        monkeypatch.setattr(transport.Link, "wait_for", lambda *_: None)
        llm.logits(tokens(12))
        assert cards.faults


@pytest.mark.skipif(not devices.is_nvidia(BEST), reason="it needs a kernel that sleeps")
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("whole_peer", [True, False])
def test_no_stream_that_runs_late_changes_a_bit(whole_peer, direct, mixed, monkeypatch):
    split_short_chunks(monkeypatch)
    monkeypatch.setattr(transport, "STAGED_BYTES", 30_000)
    with st.load(mixed, **OPTIONS) as llm:
        expected = [work(llm, seed) for seed in range(14)]  # other tokens each time, or stale buffers would do
    cards = {"peer": sized(mixed, BEST, "peer", WHOLE // 3, **OPTIONS)}
    cards = {"peer": f"{BEST}@2GiB", "helpers": []} if whole_peer else cards
    with st.load(mixed, **with_a_helper(mixed, BEST, direct) | cards) as llm:
        for seed, (name, stream) in enumerate((side_streams(llm) | {"main": None}).items()):
            with monkeypatch.context() as patch:
                delay(patch, stream)
                assert torch.equal(work(llm, seed), expected[seed]), name
