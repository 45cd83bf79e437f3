"""Prompts with an expert cache: the CPU's part in them, and groups of chunks that move each expert once."""

import threading

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import startup
from strata_triton.kernels.scaled import Results
from strata_triton.runtime.experts import prefill
from strata_triton.runtime.experts.cpu.prefill import CpuPrefill
from strata_triton.runtime.experts.grouped import GroupedPrefill
from strata_triton.runtime.planner.plan import Plan
from tests.support.blocks import relative_error
from tests.support.cards import SMALL
from tests.support.internals import (
    Stepper,
    check_slot_table,
    check_tiers,
    experts_of,
    plan_of,
    prefill_then_decode,
    resident,
)
from tests.support.placement import SPEC, WHOLE, interrupted_at, tokens, write_mixed

LONG = SMALL | {"context": 256, "prefill": 32}


@pytest.fixture
def jobs(monkeypatch):
    """The number of routes of each expert that the CPU has been given, job by job."""
    given, submit = [], CpuPrefill.submit

    def noting(cpu, layer, experts, loads, x, ids, ring):
        given.append((np.bincount(ids)[experts], np.bincount(ids)))
        return submit(cpu, layer, experts, loads, x, ids, ring)

    monkeypatch.setattr(CpuPrefill, "submit", noting)
    return given


@pytest.mark.parametrize(("share", "ram"), [(0.4, 2), (1, 2), (0.7, 0.6)])
def test_the_cpu_computes_a_prompts_rare_experts(share, ram, mixed, jobs):
    ids = tokens(40)
    with st.load(mixed, **SMALL) as llm:
        expected = llm.logits(ids)
    with st.load(mixed, **SMALL | {"cpu_share": share}, expert_cache=WHOLE // 8, ram=int(ram * WHOLE)) as llm:
        assert torch.equal(llm.logits(ids), expected) and not jobs
        assert relative_error(torch.from_numpy(Stepper(llm).prefill(ids)), expected[-1]) < 2e-2 and jobs
        if share < 0.5:
            assert all(chosen.max() <= np.median(loads[loads > 0]) for chosen, loads in jobs)
        check_tiers(llm)


@pytest.mark.parametrize("options", [{"cpu_share": 0}, {"precision": "exact"}, {"verify_stepped": False}], ids=str)
def test_what_keeps_the_cpu_out_of_prompts(options, mixed, jobs):
    options = SMALL | {"cpu_share": 1} | options
    with st.load(mixed, **options) as whole, st.load(mixed, expert_cache=WHOLE // 8, ram=WHOLE, **options) as llm:
        assert np.array_equal(Stepper(llm).prefill(tokens(40)), Stepper(whole).prefill(tokens(40))) and not jobs


def test_the_cpus_rows_join_those_of_the_triton_kernels(tmp_path, triton_device, jobs):
    spec = SPEC._replace(layers=1, moe=(6, 2, 64), gate_up={"Q8_0": 1}, down={"Q2_0": 1})
    model, found = write_mixed(tmp_path / "small.gguf", spec=spec), []
    for options in ({}, {"expert_cache": 50_000, "ram": 500_000, "cpu_share": 0.6}):
        with st.load(model, **SMALL | {"device": str(triton_device), "draft": None} | options) as llm:
            found.append(torch.from_numpy(Stepper(llm).prefill(tokens(12))))
    assert jobs and 0 < relative_error(*found) < 1e-2


def test_rows_of_any_size_take_the_results_form():
    rows = torch.randn(4, 40, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-20], [1], [1e20], [0]])
    found = Results.empty(9, 40, 16, torch.device("cpu")).in_like_form(rows.clone()).take(torch.arange(4))
    assert ((found - rows).abs() <= rows.abs().amax(1, keepdim=True) / 2048).all()


def test_the_split_follows_the_rates(mixed):
    with st.load(mixed, **SMALL | {"cpu_share": 1}, expert_cache=WHOLE // 8, ram=WHOLE) as llm:
        cpu, loads = experts_of(llm).cached.prefill.cpu, np.arange(16, 0, -1)
        cpu._share, cpu._row_fetch = "auto", 0

        def chosen(fetch, expert, row, reading=0):
            cpu._fetch, cpu._expert_seconds, cpu._row_seconds = fetch, expert, row
            return cpu.choose(np.arange(16), loads, 16, reading, 40).tolist()

        assert chosen(1, 1, 0) == list(range(15, 7, -1)) and len(chosen(3, 1, 0)) == 12
        assert len(chosen(1, 1, 1)) == 3 and not chosen(1, 100, 0)
        assert len(chosen(1, 1, 0, reading=12)) == 4 and not chosen(1, 1, 0, reading=15)


@pytest.mark.parametrize(("is_idle", "transfers"), [(True, 4), (False, 0.25)])
def test_the_prefetch_grows_while_the_bus_is_idle_and_else_shrinks(is_idle, transfers, mixed, monkeypatch):
    monkeypatch.setattr(prefill, "_PREFETCH_TOKENS", 10)
    monkeypatch.setattr(devices.Fence, "is_passed", lambda fence: is_idle)
    with st.load(mixed, **SMALL) as whole, st.load(mixed, expert_cache=WHOLE // 8, ram=WHOLE, **SMALL) as llm:
        for seed in range(16):
            assert torch.equal(llm.logits(tokens(20, seed)), whole.logits(tokens(20, seed)))
        assert list(experts_of(llm).cached.prefill._prefetched.values()) == [transfers]


def test_the_cpus_rows_reach_a_card_whose_kernels_cannot_read_ram(mixed, jobs, monkeypatch):
    found = []
    for reads_ram in (True, False):
        monkeypatch.setattr(startup, "reads_host_memory", lambda *arguments, answer=reads_ram: answer)
        with st.load(mixed, **SMALL | {"cpu_share": 0.6}, expert_cache=WHOLE // 8, ram=WHOLE) as llm:
            found.append(Stepper(llm).prefill(tokens(40)))
    assert jobs and np.array_equal(*found)


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen35moe", "qwen4exp"])
@pytest.mark.parametrize("length", [96, 110, 200])
def test_a_group_gives_the_bits_of_its_chunks(architecture, length, tiny_models):
    model, ids = tiny_models(architecture).gguf, tokens(length + 3)
    with st.load(model, **LONG) as llm:
        expected, whole = prefill_then_decode(llm, ids, 3), plan_of(llm).expert_bytes
    with st.load(model, expert_cache=whole // 4, ram=whole // 3, **LONG) as llm:
        assert plan_of(llm).group_size(all_logits=True) == 8
        assert torch.equal(prefill_then_decode(llm, ids, 3), expected)
        check_tiers(llm)


def test_a_group_of_triton_chunks_gives_their_bits(tmp_path, triton_device):
    spec = SPEC._replace(layers=2, moe=(6, 2, 64), gate_up={"Q8_0": 2}, down={"Q2_0": 2})
    model, found = write_mixed(tmp_path / "small.gguf", spec=spec), []
    for options in ({}, {"expert_cache": 100_000, "ram": 150_000}):
        with st.load(model, **SMALL | {"device": str(triton_device), "draft": None, "prefill": 9} | options) as llm:
            found.append(llm.logits(tokens(18)))
    assert torch.equal(*found)


def test_a_long_prompt_moves_each_expert_once(mixed):
    with st.load(mixed, expert_cache=WHOLE // 8, ram=0, **LONG) as llm:
        assert WHOLE / 2 < llm.generate(tokens(224), max_tokens=1).stats.file_bytes <= WHOLE
        assert sum(pool.slots for pool in plan_of(llm).pools) == len(resident(llm))


def test_checkpoints_and_the_draft_head_are_kept_inside_a_group(headed_models):
    model, ids, replies = headed_models("qwen4exp").gguf, tokens(200), []
    for options in ({}, {"expert_cache": "40KiB"}):
        with st.load(model, precision="exact", draft="mtp", **LONG | options) as llm:
            runs = [llm.generate(prompt, temperature=0, max_tokens=8) for prompt in (ids, ids[:150] + tokens(70, 1))]
            replies.append([(run.tokens, run.stats.cached_tokens, run.stats.accepted) for run in runs])
    assert replies[0] == replies[1] and replies[0][1][1] == 128


def test_a_group_can_be_cancelled_between_two_blocks(mixed, monkeypatch):
    cancel, layers, complete = threading.Event(), [], GroupedPrefill._complete
    with st.load(mixed, expert_cache=WHOLE // 4, ram=WHOLE // 2, **LONG) as llm:
        expected = Stepper(llm).prefill(tokens(128))
        with monkeypatch.context() as patch:
            patch.setattr(GroupedPrefill, "_complete", lambda *given: (complete(*given), layers.append(cancel.set())))
            assert llm.generate(tokens(128), cancel=cancel).finish_reason == "cancelled" and len(layers) == 1
        assert np.array_equal(Stepper(llm).prefill(tokens(128), turn=128), expected)


def test_a_group_gives_back_the_slots_that_it_borrows_whatever_happens(mixed, monkeypatch):
    monkeypatch.setattr(Plan, "loan_for", lambda plan, tokens, all_logits, chunks=1, end=0: WHOLE // 4 * (chunks > 1))
    with st.load(mixed, expert_cache=WHOLE // 2, ram=WHOLE * 9 // 10, **LONG) as llm:
        prefill_then_decode(llm, tokens(60), 59)
        before, expected = resident(llm), llm.logits(tokens(128))
        assert len(before - resident(llm)) <= 2
        for line in np.random.default_rng(0).integers(2500, size=25):
            with interrupted_at(line):
                llm.logits(tokens(128))
            assert torch.equal(llm.logits(tokens(128)), expected)
            check_slot_table(llm)
            check_tiers(llm)
