"""Plans for several cards, and the options that name them."""

import json
from dataclasses import replace

import numpy as np
import pytest

import strata_triton as st
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner import cards
from strata_triton.runtime.planner.cards import Card, Cards, find_cards
from strata_triton.runtime.planner.machine import Machine
from strata_triton.runtime.planner.more_cards import plan_with_cards
from strata_triton.runtime.planner.placement import Placement
from strata_triton.support import host
from strata_triton.support.sizes import GIB, MIB
from tests.support import xpu as intel
from tests.support.cards import SMALL, sized
from tests.support.placement import WHOLE, tokens


def card(index, gib):
    return Machine(f"xpu:{index}", "xpu", int(gib * GIB), host.Ram(60 * GIB, 64 * GIB))


def planned(needs, main, peer=None, helpers=(), **options):
    names = [other.machine.name for other in helpers]
    return plan_with_cards(needs, LoadOptions(**options, helpers=names), main, Cards(peer, tuple(helpers)))


def test_no_card_is_overfilled_and_no_expert_has_two_places(needs):
    rng = np.random.default_rng(0)
    for _ in range(20):
        main, *others = (card(index, rng.uniform(10, 48)) for index in range(4))
        peer, *helpers = (Card(other, rng.choice([None, 6 * GIB]), rng.choice([0.2, 1, 2])) for other in others)
        options = {"ram": int(rng.choice([0, 12, 99])) * GIB, "ep_prefill": bool(rng.integers(4))}
        plan, alone = planned(needs, main, peer, helpers, **options), planned(needs, main, **options)
        assert (plan.prefill, plan.short_read) == (alone.prefill, alone.short_read) and plan.device_bytes <= plan.budget
        for other in others:
            assert sum(c.device_bytes for c in plan.cards if c.machine is other) <= other.vram - other.usual_reserve
        placement = Placement.of(plan, rng.permutation(plan.all_experts)[:5000])
        taken = np.sum([placement.peer, placement.ram, *placement.helpers], 0)
        assert (
            taken.max() <= 1
            and not (placement.main & placement.peer).any()
            and not placement.peer.flat[placement.fill_order].any()
        )
        assert np.count_nonzero(taken == 0) == (sum(plan.unheld_counts) if plan.pools else placement.main.sum())
        assert [mask.sum(1).tolist() for mask in placement.helpers] == [list(other.experts) for other in plan.helpers]


def test_two_cards_that_hold_all_need_no_cache_and_no_ram(needs):
    plan = planned(needs, card(0, 32), Card(card(1, 32), None))
    assert not plan.pools and sum(plan.kept) + sum(plan.peer.experts) == 24576 and plan.pinned_experts == 0
    assert plan.maps_tables and plan.peer.exchange_bytes == pytest.approx(4096 * (1 + 10) * 2560 * 2, rel=0.15)


def test_a_slow_peer_computes_fewer_and_lends_the_rest(needs):
    equal, slow = (planned(needs, card(0, 12), Card(card(1, 32), None, speed), ram=0) for speed in (1, 0.1))
    assert equal.peer.room < 3 * MIB and not equal.helpers
    assert 0.3 < sum(slow.peer.experts) / 24576 < 0.35 and slow.helpers[0].room < 3 * MIB
    assert slow.file_experts - equal.file_experts < 200


def test_unlike_cards_are_timed(xpu, monkeypatch):
    xpu(intel.B580, intel.A770, intel.B580)
    monkeypatch.setattr(cards.devices, "vram_rate", lambda device: 6e11 / (2 + device.index))
    speeds = [find_cards(LoadOptions(peer=name), card(0, 12)).peer.speed for name in ("xpu:1", "2")]
    assert speeds == [2 / 3, 1]


def test_a_card_that_is_named_again_shares_its_memory(needs):
    plan = planned(needs, main := card(0, 40), Card(main, 14 * GIB), [Card(main, 4 * GIB)], ram=0)
    assert 38 * GIB < plan.device_bytes + sum(other.device_bytes for other in plan.cards) <= 38.5 * GIB
    assert plan.peer.budget == 14 * GIB and plan.peer.driver_bytes == 0
    with pytest.raises(st.StrataError, match=r"peer xpu:0 has .* too small for one expert.*lower vram"):
        planned(needs, main, Card(main, None))


@pytest.mark.parametrize(
    ("gib", "ram", "message"), [(64, 0, "so no other card is used"), (12, 50 * GIB, "helper xpu:1 is not used")]
)
def test_a_card_that_has_nothing_to_do_is_reported(gib, ram, message, needs, caplog):
    plan = planned(needs, card(0, gib), helpers=[Card(card(1, 16), None)], ram=ram)
    assert message in caplog.text and not any(other.expert_bytes for other in plan.cards)


@pytest.mark.parametrize(("gib", "warns"), [(4, True), (40, False)])
def test_experts_that_are_left_to_the_file_are_reported(gib, warns, needs, caplog):
    main = replace(card(0, 12), ram=host.Ram(16 * GIB, 16 * GIB))
    plan = planned(needs, main, helpers=[Card(card(1, gib), None)])
    assert bool(plan.file_experts) == ("read from the file" in caplog.text) == warns


def test_a_peer_without_room_for_its_buffers_becomes_a_helper(mixed, caplog):
    options = SMALL | {"device": "cpu", "expert_cache": WHOLE // 4, "prefill": 128}
    small = sized(mixed, "cpu", "peer", 100, **options)
    stats = st.generate(mixed, tokens(30), max_tokens=3, peer=small, **options).stats
    assert stats.peer_rows == 0 < stats.helper_bytes
    (line,) = caplog.messages
    assert "do not fit on cpu, so it is used as a helper" in line and "\n" not in line


def test_on_the_cpu_a_card_gets_experts_without_a_cache_size(mixed):
    assert st.generate(mixed, tokens(12), max_tokens=2, device="cpu", peer="cpu", **SMALL).stats.peer_rows > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peer": "xpu:77"}, "peer xpu:77 is missing"),
        ({"helpers": ["cpu", "cuda:77@1GiB"]}, "helper cuda:77 is missing"),
        ({"peer": "1"}, "peer 1 is missing"),
        ({"peer": "cpu@1KiB"}, "too small for one expert.*raise its size"),
        ({"helpers": "cpu@0"}, "too small for one expert"),
        ({"peer": "gpu1"}, "peer must name a card"),
        ({"peer": ["cpu"]}, "peer must name a card"),
        ({"helpers": [""]}, "helpers must name a card"),
        ({"helpers": ["cpu@lots"]}, "the size of helpers cpu must be"),
        ({"ep_prefill": 0}, "True or False"),
    ],
)
def test_a_wrong_card_is_a_clear_error(options, message, mixed):
    with pytest.raises(st.StrataError, match=message):
        st.load(mixed, device="cpu", **options)


def test_a_peer_of_another_kind_is_refused(xpu):
    xpu(intel.B580)
    with pytest.raises(st.StrataError, match=r"not of the same kind.*cpu_share"):
        find_cards(LoadOptions(peer="cpu"), card(0, 12))


def test_the_command_shows_every_card(hollow, call):
    flags = hollow("flash-next").paths[0], "--device", "xpu:5", "--vram", "12GiB", "--ram", "0", "--helpers", "7@8GiB"
    table = call("plan", *flags, "--expert-parallel-device", "6@16GiB", "--helpers", "xpu:8@4G")[1]
    assert all(title in table for title in ("Peer xpu:6", "Helper xpu:7", "Helper xpu:8", "exchange buffers"))
    report = json.loads(call("plan", *flags, "--peer-device", "6@16GiB", "--json")[1])
    assert [(other["role"], other["vram_budget"]) for other in report["cards"]] == [
        ("peer", 16 * GIB),
        ("helper", 8 * GIB),
    ]
    assert report["file_experts"] + sum(other["experts"] for other in report["cards"]) == report["experts"]
