"""Cards that lend their memory."""

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.modelfile.reading import OpenFile
from strata_triton.runtime.experts import transport
from strata_triton.runtime.experts.file import FileSource
from tests.conftest import BEST
from tests.support.cards import CACHED, SMALL, sized
from tests.support.internals import (
    check_slot_table,
    counters_of,
    cpu_executor,
    cpu_internals,
    links_of,
    mover_and_its_file,
    plan_of,
    prefill_then_decode,
    resident,
    store_of,
)
from tests.support.placement import EXPERTS, WHOLE, expert_sizes, interrupted_at, tokens, write_strp


@pytest.fixture
def helper(mixed):
    return lambda size, device=BEST: sized(mixed, device, "helper", size, **CACHED)


@pytest.fixture
def expected(mixed):
    with st.load(mixed, **SMALL) as llm:
        return prefill_then_decode(llm, tokens(90), 6)  # the last chunk is a short prefill


def held_by(llm):
    return [set(map(tuple, np.argwhere(card.held).tolist())) for card in store_of(llm).helpers]


@pytest.mark.parametrize("direct", [True, False])
def test_any_helpers_give_the_same_bits(direct, mixed, helper, expected, monkeypatch):
    monkeypatch.setattr(transport, "STAGED_BYTES", 10_000)
    one, in_ram = helper(max(expert_sizes()) * 11 // 10), f"cpu@{WHOLE // 5}"
    for helpers, ram in [([one], 0), ([helper(WHOLE // 3), in_ram], WHOLE // 3), ([str(BEST)], 0)]:
        with st.load(mixed, **CACHED | {"ram": ram}, helpers=helpers, direct_copies=direct) as llm:
            for _ in range(2):
                assert torch.equal(prefill_then_decode(llm, tokens(90), 6), expected), helpers
            assert counters_of(llm).helper_bytes > 0 and links_of(llm)[0].is_direct == direct


def test_helpers_hold_what_the_card_and_the_ram_do_not(mixed, helper, tmp_path):
    profile = write_strp(tmp_path / "hot", [(layer, expert) for expert in range(15, 5, -1) for layer in range(4)])
    options = CACHED | {"ram": EXPERTS * expert_sizes()[0] * 11 // 10, "expert_profile": profile}
    with st.load(mixed, **options, helpers=[helper(WHOLE // 7)] * 2) as llm:
        (first, second), pinned = (
            held_by(llm),
            set(map(tuple, np.argwhere(store_of(llm).ram.held).tolist())),
        )
        assert first and second and not (first & second or (first | second) & (resident(llm) | pinned))
        assert {(layer, 15) for layer in range(4)} <= resident(llm) and (3, 6) in first


@pytest.mark.parametrize("share", [0, 1])
def test_no_byte_that_a_helper_holds_is_read_from_the_file(share, mixed, helper, monkeypatch):
    """Not even for the CPU to compute."""
    asked, read, computed, real = [], [], set(), (FileSource._reads, OpenFile.read_into)
    with st.load(
        mixed, **CACHED | {"cpu_share": share, "ram": share * WHOLE // 8}, helpers=[helper(WHOLE // 2)], draft=None
    ) as llm:
        monkeypatch.setattr(
            FileSource, "_reads", lambda *given: asked.extend((given[1], e) for e in given[2]) or real[0](*given)
        )
        monkeypatch.setattr(OpenFile, "read_into", lambda *given: read.extend(map(len, given[2])) or real[1](*given))
        if cpu_executor(llm):
            pool, rows, *_ = cpu_internals(llm)
            serve = pool.serve

            def noting(layer, *rest):
                outcome = serve(layer, *rest)
                computed.update((layer, expert) for expert in rows[2, 4:][:3].tolist() if expert < EXPERTS)
                return outcome

            monkeypatch.setattr(pool, "serve", noting)
        stats, (held,) = llm.generate(tokens(30), temperature=1, seed=0, max_tokens=40).stats, held_by(llm)
    assert asked and stats.helper_bytes > WHOLE // 3 and not held & (set(asked) | computed)
    assert bool(computed) == bool(share)
    assert share or BEST.type != "cpu" or stats.file_bytes == sum(read)


def test_the_helpers_misses_go_to_the_file_in_one_call(mixed, helper):
    with st.load(mixed, **CACHED, helpers=[helper(WHOLE // 5)] * 2) as llm:
        (mover, file), calls, held = mover_and_its_file(llm), [], set.union(*held_by(llm))
        file.send = lambda layer, experts, *rest: calls.append(experts.tolist())
        experts, size = np.arange(3, 13), plan_of(llm).needs.shapes[0].raw_bytes
        target = torch.zeros(len(experts), size, dtype=torch.uint8, device=BEST)
        mover.send(0, experts, target, np.arange(len(experts)))()
        assert calls == [[expert for expert in experts if (0, expert) not in held]] and 0 < len(calls[0]) < 8
        assert target.any(1).tolist() == [(0, expert) in held for expert in experts]


def test_a_helper_with_room_for_all_leaves_the_file_alone(mixed):
    with st.load(mixed, **CACHED, helpers=[str(BEST)]) as llm:
        stats = llm.generate(tokens(50), temperature=1, seed=0, max_tokens=30).stats
    assert stats.file_bytes == 0 < stats.helper_bytes


def test_the_switch_keeps_helpers_out_of_prompts_only(mixed, expected, monkeypatch):
    monkeypatch.setenv("STRATA_PREFILL_HELPER_SOURCE", "0")
    with st.load(mixed, **CACHED, helpers=[str(BEST)]) as llm:
        assert torch.equal(prefill_then_decode(llm, tokens(90), 6), expected)
        prompt = llm.generate(tokens(43, seed=1), max_tokens=1).stats
        assert prompt.helper_bytes == 0 < prompt.file_bytes
        assert llm.generate(tokens(43, seed=2), max_tokens=9).stats.helper_bytes > 0
    with st.load(mixed, **CACHED, helpers=[str(BEST)], prefill_helper_source=True) as llm:
        assert llm.generate(tokens(43), max_tokens=1).stats.file_bytes == 0


@pytest.mark.parametrize("fault", ["corrupts", "raises"])
def test_direct_copies_that_fail_their_test_are_not_used(fault, mixed, expected, monkeypatch, caplog):
    hop = transport.Lane._hop

    def faulty(lane, end, name, targets, sources):
        hop(lane, end, name, targets, sources)
        if name == "direct" and fault == "raises":
            raise RuntimeError("peer access is not supported")
        if name == "direct" and len(targets[-1]) > 1 << 20:
            targets[-1][-1] ^= 1

    monkeypatch.setattr(transport.Lane, "_hop", faulty)
    with st.load(mixed, **CACHED, helpers=[str(BEST)]) as llm:
        assert not links_of(llm)[0].is_direct and torch.equal(prefill_then_decode(llm, tokens(90), 6), expected)
    assert caplog.text.count("fail their test") == 1


@pytest.mark.parametrize("length", [3, 20])
def test_a_helper_that_stops_answering_is_an_error(length, mixed, monkeypatch):
    with st.load(mixed, **CACHED, helpers=[str(BEST)]) as llm:
        before = llm.logits(tokens(length, seed=1))
        with monkeypatch.context() as patch, pytest.raises(st.StrataError, match=r"helper .* has not answered"):
            patch.setattr(transport, "PATIENCE", 0.02)
            patch.setattr(devices.Fence, "is_passed", lambda fence: False)
            llm.logits(tokens(length))
        assert torch.equal(llm.logits(tokens(length, seed=1)), before)


def test_an_interrupt_at_any_line_spoils_nothing(mixed, helper):
    with st.load(mixed, **CACHED, helpers=[helper(WHOLE // 2)], direct_copies=False) as llm:
        before = prefill_then_decode(llm, tokens(14), 2)
        for line in range(1, 6000, 499):
            with interrupted_at(line):
                prefill_then_decode(llm, tokens(14, seed=line), 2)
            assert torch.equal(prefill_then_decode(llm, tokens(14), 2), before), line
            check_slot_table(llm)
