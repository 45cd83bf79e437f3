"""Plans for several cards, and the options that name them."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import strata_triton as st
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner.cards import Card, Cards
from strata_triton.runtime.planner.machine import Machine
from strata_triton.runtime.planner.more_cards import plan_with_cards
from strata_triton.runtime.planner.placement import Placement
from strata_triton.runtime.planner.speeds import Network, Speeds
from strata_triton.runtime.planner.worker_plan import plan_share
from strata_triton.support import host
from strata_triton.support.sizes import GIB, MIB
from tests.support.cards import SMALL, sized
from tests.support.placement import WHOLE, tokens

CORES = Speeds(60e9, 60e9, 1e12, 16)


def card(index, gib):
    return Machine(f"xpu:{index}", "xpu", int(gib * GIB), host.Ram(60 * GIB, 64 * GIB))


def worker(name="tcp://b:1", gib=64, round_trip=2e-4, gbit=10, speeds=CORES, kind="cpu", ram=0):
    machine = Machine(name, kind, gib * GIB, host.Ram(0, 0), repacked=kind != "cpu")
    return Card(machine, gib * GIB, speeds, Network(round_trip, gbit * 1.15e8), is_remote=True, ram=ram * GIB)


def planned(needs, main, peers=(), helpers=(), speeds=None, **options):
    names = [other.machine.name for other in helpers]
    cards = Cards(tuple(peers), tuple(helpers), speeds)
    return plan_with_cards(needs, LoadOptions(**options, helpers=names), main, cards)


def test_no_card_is_overfilled_and_no_expert_has_two_places(needs):
    rng, duties = np.random.default_rng(0), set()
    for _ in range(16):
        main, *others = (card(index, rng.uniform(10, 48)) for index in range(5))
        speeds = [Speeds(*np.multiply(Speeds(), factor)) for factor in rng.choice([0.05, 1, 2], 4)]
        cards = [Card(other, rng.choice([None, 6 * GIB]), speed) for other, speed in zip(others, speeds, strict=True)]
        far = worker(gib=int(rng.integers(4, 40)), round_trip=rng.choice([2e-4, 5e-3]), gbit=rng.choice([1, 10]))
        peers, helpers = [*cards[: rng.integers(3)], far], cards[2:]
        options = {"ram": int(rng.choice([0, 12, 99])) * GIB, "ep_prefill": bool(rng.integers(4))}
        plan, alone = planned(needs, main, peers, helpers, Speeds(), **options), planned(needs, main, **options)
        assert (plan.prefill, plan.short_read) == (alone.prefill, alone.short_read) and plan.device_bytes <= plan.budget
        assert len(plan.peers) + len(plan.idle_peers) == len(peers)
        for other in (*others, far.machine):
            assert sum(c.device_bytes for c in plan.cards if c.machine is other) <= other.vram - other.usual_reserve
        placement = Placement.of(plan, rng.permutation(plan.all_experts)[:5000])
        taken = np.sum([placement.peer, placement.ram, *placement.helpers], 0)
        assert taken.max() <= 1 and np.sum([placement.main, *placement.peers], 0).max() <= 1
        assert not placement.peer.flat[placement.fill_order].any()
        assert np.count_nonzero(taken == 0) == (sum(plan.unheld_counts) if plan.pools else placement.main.sum())
        masks = [*placement.peers, *placement.helpers]
        assert [mask.sum(1).tolist() for mask in masks] == [list(other.experts) for other in plan.cards]
        duties |= {peer.duty for peer in plan.peers}
    assert len(duties) == 3


def test_cards_that_hold_all_need_no_cache_and_no_ram(needs):
    plan = planned(needs, card(0, 24), [Card(card(1, 24), None), Card(card(2, 24), None)], speeds=Speeds(), ram=8 * GIB)
    first, second = (sum(peer.experts) for peer in plan.peers)
    assert not plan.pools and sum(plan.kept) + first + second == 24576 and plan.pinned_experts == 0
    assert first == pytest.approx(second, rel=0.1) and plan.maps_tables
    assert plan.peers[0].exchange_bytes == pytest.approx(4096 * (1 + 10) * 2560 * 2, rel=0.15)


def test_peers_take_turns_at_the_hot_experts(needs):
    plan = planned(needs, card(0, 12), [Card(card(1, 24), None), Card(card(2, 24), None)], ram=0)
    ranking = np.arange(plan.all_experts)
    first, second = (np.flatnonzero(mask[0]).mean() for mask in Placement.of(plan, ranking).peers)
    assert first == pytest.approx(second, abs=3)


def test_a_slow_peer_computes_fewer_and_lends_the_rest(needs):
    peers = (Card(card(1, 32), None, Speeds(memory)) for memory in (400e9, 4e9))
    equal, slow = (planned(needs, card(0, 12), [peer], speeds=Speeds(), ram=0) for peer in peers)
    assert equal.peers[0].room < 3 * MIB and not equal.helpers
    assert 0 < sum(slow.peers[0].experts) < 0.7 * sum(equal.peers[0].experts) and slow.helpers[0].room < 3 * MIB
    assert slow.file_experts - equal.file_experts < 400


def test_the_faster_of_two_workers_gets_more(needs):
    slow = Speeds(20e9, 20e9, 2e11, 4)
    plan = planned(needs, card(0, 12), [worker(), worker("tcp://c:1", speeds=slow)], speeds=Speeds(), ram=0)
    fast, slower = (sum(peer.experts) for peer in plan.peers)
    assert fast > 2 * slower > 0 and all(peer.sums and peer.decodes for peer in plan.peers)


@pytest.mark.parametrize(
    ("far", "ram", "expected"),
    [
        (worker(speeds=Speeds(), kind="cuda", gib=48), 8, "prompts and decode"),
        (worker(speeds=Speeds(), kind="cuda", gib=48, round_trip=0.02), 8, "prompts only: it would slow decode"),
        (worker(gbit=1, speeds=CORES._replace(matmul=1e11)), 8, "decode only: it would slow prompts"),
        (worker(gbit=0.1, round_trip=0.02), 50, "not used: it would slow decode.*20 ms.*prompts would gain nothing"),
    ],
)
def test_a_worker_takes_part_only_where_it_gains(far, ram, expected, needs, caplog):
    plan = planned(needs, card(0, 12), [far], speeds=Speeds(), ram=ram * GIB)
    if expected == "prompts and decode":
        assert plan.peers[0].duty == expected and not caplog.messages
    else:
        assert re.search(rf"peer tcp://b:1 (takes part in|is) {expected}", caplog.text)
    if "only: it would slow decode" in expected:
        assert plan.main_experts == (512,) * 48 and plan.pinned_experts > 4000
    if "not used" in expected:
        assert replace(plan, idle_peers=()) == planned(needs, card(0, 12), ram=ram * GIB)


def test_a_workers_ram_takes_what_its_card_cannot(needs):
    far = worker(speeds=Speeds(), kind="cuda", gib=8, ram=48)
    plan = planned(needs, card(0, 12), [far], speeds=Speeds(), ram=0)
    (peer,) = plan.peers
    assert peer.room == 0 and peer.ram_bytes > 20 * GIB and not plan.splits_chunks
    own = plan_share(needs, LoadOptions(), far._replace(machine=card(0, 9.5)), peer.experts, 4096, 8)
    assert own.main_experts == peer.experts and own.file_experts == 0 and own.expert_bytes > 4 * GIB


def test_a_card_that_is_named_again_shares_its_memory(needs):
    plan = planned(needs, main := card(0, 40), [Card(main, 14 * GIB)], [Card(main, 4 * GIB)], ram=0)
    assert 38 * GIB < plan.device_bytes + sum(other.device_bytes for other in plan.cards) <= 38.5 * GIB
    assert plan.peers[0].budget == pytest.approx(14 * GIB, rel=0.01)
    assert plan.peers[0].driver_bytes > 0 == plan.helpers[0].driver_bytes, "a peer is a process of its own"
    with pytest.raises(st.StrataError, match=r"peer xpu:0 has .* too small for one expert.*lower vram"):
        planned(needs, main, [Card(main, None)])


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
    assert "is used as a helper" in line and "do not fit on cpu" in line and "\n" not in line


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
        ({"peers": ["tcp://host"]}, "peers must name a card.*or a worker as 'tcp://host:port'"),
        ({"peers": "cpu,host:5000"}, "not 'host:5000'"),
        ({"peers": ["tcp://host:70000"]}, "peers must name"),
        ({"peers": ["tcp://host:1@4GiB"]}, "peers must name"),
        ({"peer": "tcp://host:1", "peers": ["TCP://Host:1/"]}, "names tcp://host:1 twice"),
        ({"helpers": ["tcp://host:1"]}, "helpers must name a card"),
        ({"helpers": [""]}, "helpers must name a card"),
        ({"helpers": ["cpu@lots"]}, "the size of helpers cpu must be"),
        ({"ep_prefill": 0}, "True or False"),
    ],
)
def test_a_wrong_card_is_a_clear_error(options, message, mixed):
    with pytest.raises(st.StrataError, match=message):
        st.load(mixed, device="cpu", **options)


def test_a_peer_of_another_kind_returns_sums(needs):
    cores = Card(Machine("cpu", "cpu", 60 * GIB, host.Ram(60 * GIB, 64 * GIB), False, True), 20 * GIB)
    assert [peer.sums for peer in planned(needs, card(0, 12), [cores, Card(card(1, 16), None)]).peers] == [True, False]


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
