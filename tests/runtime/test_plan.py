"""The plan, on the headers of full-size models and on made-up machines."""

import functools
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import strata_triton as st
from perf import synth_model
from strata_triton import device as devices
from strata_triton.kernels.gpu.launching import dry_run
from strata_triton.models import read_model
from strata_triton.models.batch import Mode, Snapshot
from strata_triton.options import LoadOptions
from strata_triton.runtime.experts.cache import ExpertCache
from strata_triton.runtime.planner.conversations import use_what_is_left
from strata_triton.runtime.planner.machine import Machine
from strata_triton.runtime.planner.one_card import make_plan
from strata_triton.runtime.prefill import prefill
from strata_triton.runtime.runner import Runner
from strata_triton.support import host
from strata_triton.support.sizes import GIB, MIB, parse_size
from tests.support.allocator import BestFit
from tests.support.internals import plan_of, slab_sizes_of
from tests.support.placement import WHOLE, expert_sizes

_FLASH = synth_model.tensors(synth_model.MODELS["flash-next"], 48, mtp=False)
FLASH_EXPERTS = sum(tensor.size for tensor in _FLASH if "_exps" in tensor.name)


def planned(needs, free=12 * GIB, ram_free=60 * GIB, kind="cuda", **options):
    return make_plan(needs, LoadOptions(**options), Machine(f"{kind}:0", kind, free, host.Ram(ram_free, 64 * GIB)))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("12GiB", 12 << 30),
        ("12 gb", 12 * 10**9),
        ("0.5G", 1 << 29),
        (" 3 Mi", 3 << 20),
        ("70", 70),
        (2e3, 2000),
        (0, 0),
    ],
)
def test_sizes(text, size):
    assert parse_size("vram", text) == size


@pytest.mark.parametrize("value", ["", "12 gigs", "-1G", "1e9", "nan", "١٢G", -1, True, float("inf"), [1]])
@pytest.mark.parametrize("name", ["vram", "ram", "expert_cache"])
def test_what_is_no_size(name, value):
    with pytest.raises(st.StrataError, match=f"{name} must be a number of bytes, or text such as '12GiB'"):
        LoadOptions(**{name: value})


def test_no_options_fill_the_card_and_pin_every_expert(needs):
    plan = planned(needs)
    assert 0 <= 11.5 * GIB - plan.device_bytes < needs.largest_expert and plan.prefill == 4096
    assert plan.host_parts["pinned experts"] == FLASH_EXPERTS and plan.file_experts == 0
    assert planned(needs, kind="xpu").budget == 10.5 * GIB
    assert not planned(needs, free=50 * GIB).pools and planned(needs, free=50 * GIB).pinned_experts == 0


def test_exact_precision_gives_the_cpu_a_share_only_if_asked(needs):
    exact = replace(needs, exact=True)
    assert planned(needs).prompts_use_cpu and not planned(exact).may_use_cpu
    assert planned(exact, cpu_share=0.5).may_use_cpu and not planned(exact, cpu_share=0.5).prompts_use_cpu


def test_every_budget_is_kept_with_little_waste(needs):
    rng = np.random.default_rng(0)
    for _ in range(30):
        free, vram, ram, ram_free = (int(GIB * rng.uniform(8, 47)) for _ in range(4))
        plan = planned(needs, free, ram_free, vram=vram, ram=ram, context=int(rng.integers(1, 40_000)))
        assert plan.device_bytes <= min(vram, free - 512 * MIB) and plan.borrowed_bytes <= plan.expert_bytes
        assert plan.host_parts["pinned experts"] <= ram and sum(plan.host_parts.values()) + plan.headroom <= max(
            ram_free, plan.headroom + 3 * GIB
        )
        useful = sum(pool.slots * needs.shapes[pool.layers[0]].file_bytes for pool in plan.pools)
        assert useful > 0.98 * (plan.expert_bytes + plan.budget - plan.device_bytes) or not plan.pools


def test_slabs_hold_the_slots_exactly(needs):
    plan = planned(needs)
    sizes = slab_sizes_of(ExpertCache(plan, mock.Mock(device=torch.device("cpu")), mock.Mock()))
    assert sum(sizes) == plan.expert_bytes and max(sizes) <= GIB
    assert sum(-size % (2 * MIB) for size in sizes) < 0.01 * plan.expert_bytes  # torch rounds them up


def test_each_option_takes_its_share(needs, monkeypatch):
    def slots(needs=needs, **options):
        plan = planned(needs, **options)
        return plan.expert_bytes + plan.spare_slots * needs.largest_expert

    slots = functools.partial(slots, context=32768)
    usual, near = slots(), functools.partial(pytest.approx, abs=3 * MIB)
    assert slots(vram="10GiB") == near(usual - 1.5 * GIB) and slots(vram="100GiB") == usual
    assert slots(vram_reserve_mib=1536) == near(usual - GIB)
    assert slots(vram="10GiB", vram_reserve_mib=512) == near(usual - 2 * GIB)
    assert slots(replace(needs, draft_bytes=GIB)) == near(usual - GIB)
    assert slots(context=8192) > usual > slots(context=8192) - 40 * MIB, "only the RoPE table grows with the context"
    named = planned(needs, expert_cache="2GiB")
    assert named.expert_bytes == near(2 * GIB) and named.borrowed_bytes == 0

    def pinned(**options):
        return planned(needs, ram_free=32 * GIB, **options).host_parts["pinned experts"]

    monkeypatch.setenv("STRATA_RESIDENT_HEADROOM_GIB", "10.5")
    assert pinned(resident_headroom_gib=8.5) - pinned() == near(2 * GIB) and 19 * GIB < pinned() < 21.5 * GIB
    assert pinned(ram="5GiB") == near(5 * GIB) and pinned(ram=0) == 0
    monkeypatch.setenv("STRATA_RESIDENT_HEADROOM_GIB", "lots")
    with pytest.raises(st.StrataError, match="STRATA_RESIDENT_HEADROOM_GIB must be a number"):
        pinned()


def finished(needs, free, ram_free=60 * GIB, **options):
    return use_what_is_left(planned(needs, free, ram_free, **options), LoadOptions(**options))


def test_the_default_context_is_as_long_as_costs_no_speed(needs, caplog):
    large, cached = finished(needs, 80 * GIB), finished(needs, 12 * GIB)
    assert [(plan.context, plan.parallel, bool(plan.pools)) for plan in (large, cached)] == [
        (131072, 32, False),
        (131072, 8, True),
    ]
    assert cached.kv_bytes < 200 * MIB < 3 * GIB < cached.kv_loan and not caplog.text
    small = finished(needs, 9 * GIB)
    assert 8192 < small.context < 131072 and small.kv_bytes == cached.kv_bytes and small.parallel >= 4

    barely = finished(needs, planned(needs, 80 * GIB).device_bytes + 512 * MIB + 100 * MIB)
    assert (barely.context, barely.parallel, barely.pools) == (11264, 4, ()) and "context is 11264" in caplog.text
    for plan in (large, cached, small, barely):
        assert needs.layout.bytes_for_context(plan.context) <= plan.kv_limit
        assert plan.device_bytes + plan.kv_spare <= plan.budget
    assert finished(needs, 12 * GIB, context="32k", parallel=2).context == 32768


def test_the_prefix_cache_comes_out_of_the_ram(needs):
    small, ample = (finished(needs, 12 * GIB, ram_free) for ram_free in (28 * GIB, 60 * GIB))
    assert GIB < small.prefix_cache <= 1.5 * GIB < 4 * GIB < ample.prefix_cache < 5 * GIB
    named = finished(needs, 12 * GIB, 28 * GIB, prefix_cache="8GiB")
    assert named.prefix_cache == 8 * GIB and named.taken_ram == pytest.approx(small.taken_ram, abs=3 * MIB)


def test_an_integrated_gpu_pins_what_its_cache_leaves(needs):
    machine = Machine("xpu:0", "xpu", 16 * GIB, host.Ram(30 * GIB, 32 * GIB), shares_ram=True)
    plan = make_plan(needs, LoadOptions(), machine)
    assert 25 * GIB < plan.device_bytes + sum(plan.host_parts.values()) <= 26 * GIB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vram": "4GiB"}, r"vram allows 4.00 GiB, which is \d.\d+ GiB short.*raise vram to \d+MiB.*smaller quant"),
        ({"free": 4 * GIB}, r"3.50 GiB are free.*close what else uses the card"),
        ({"context": 262144, "free": 10 * GIB}, "short.*lower context"),
        ({"prefill": 32768, "context": 32768}, "short.*lower prefill"),
        ({"expert_cache": "9GiB"}, "short.*lower expert_cache"),
        ({"expert_cache": "1MiB"}, "holds no expert; raise it to 1305600"),
        ({"vram_reserve_mib": 8000}, r"lower vram_reserve_mib to \d+"),
        ({"resident_experts": True, "ram": "30GiB"}, "pins 39.97 GiB, but ram allows 30.00 GiB.*9.97 GiB short"),
        ({"resident_experts": True, "ram_free": 40 * GIB}, "RAM has room for.*STRATA_RESIDENT_HEADROOM_GIB"),
        ({"ram_free": GIB, "prefix_cache": "2GiB"}, "of RAM before any expert is pinned.*short.*container"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_shortfall(options, message, needs):
    with pytest.raises(st.StrataError, match=message):
        planned(needs, **options)


def test_the_advised_vram_is_enough_and_shortens_the_chunks(needs, caplog):
    with pytest.raises(st.StrataError) as refusal:
        planned(needs, vram="1GiB")
    advised = int(str(refusal.value).split("raise vram to ")[1].split("MiB")[0]) * MIB
    assert planned(needs, vram=advised).device_bytes <= advised and "prefill is lowered to 64" in caplog.text
    with pytest.raises(st.StrataError):
        planned(needs, vram=advised - 8 * MIB)


def test_the_cpu_pins_nothing_and_takes_no_short_reads_unless_asked(mixed):
    with st.load(mixed, device="cpu", expert_cache=min(expert_sizes())) as llm:
        plan = plan_of(llm)
        assert (plan.pinned_experts, plan.short_read, sum(pool.slots for pool in plan.pools)) == (0, 0, 1)
    with st.load(mixed, device="cpu", expert_cache=WHOLE) as llm:
        assert not plan_of(llm).pools


@pytest.mark.parametrize("version", [1, 2])
def test_a_containers_limit_counts(version, tmp_path, monkeypatch):
    """The limit is a parent group's. Its page cache can give way."""
    names, prefix = [("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current")], "total_"
    (root := tmp_path / ("memory" if version == 1 else "")).joinpath("pod/box").mkdir(parents=True)
    (tmp_path / "own").write_text("3:cpu:/x\n4:memory:/pod/box\n" if version == 1 else "0::/pod/box\n")
    for group, most in [("pod", 300 * MIB), ("pod/box", 2**63 if version == 1 else "max")]:
        for name, value in zip(names[version - 1], (most, 250 * MIB), strict=True):
            (root / group / name).write_text(f"{value}\n")
        (root / group / "memory.stat").write_text(f"anon 5\n{prefix * (version == 1)}inactive_file {100 * MIB}\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    assert host.ram(with_swap=True)[:2] == (150 * MIB, 300 * MIB)


@pytest.mark.skipif(bool(devices.gpus()), reason="the interpreter's dry runs are on the CPU")
@pytest.mark.parametrize("precision", ["fast", pytest.param("exact", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", synth_model.MODELS)
def test_a_chunks_buffers_fit_the_block_that_it_borrows(name, precision, hollow, triton_device, monkeypatch):
    def measure():
        runner = Runner(read_model(hollow(name, 4)), options, show_progress=False)
        tokens, context = 2048, runner.plan.context
        inputs = runner.reader.view(torch.empty(runner.reader.buffer_bytes(tokens), dtype=torch.uint8), tokens)
        snapshot = Snapshot(700, state := runner.kv_cache.states[0], torch.empty_like(state))
        batch = runner.experts.batch(Mode.PREFILL, inputs, context - tokens, context, [snapshot])
        with BestFit() as allocator:
            prefill(runner.model, batch, runner.kv_cache.layers)
        estimate = runner.plan.needs.chunk_bytes(tokens, context, True, in_one_block=True)
        assert 0.5 * estimate < allocator.high_water < estimate - 128 * MIB  # which is for staged paths

    monkeypatch.setattr(devices, "upload", lambda array, device: torch.empty(array.shape, dtype=torch.uint8))
    options = LoadOptions(device="cpu", expert_cache="100MiB", precision=precision)
    dry_run(measure)


def test_the_command_plans_for_a_card_that_is_not_there(hollow, call):
    path = hollow("flash-next").paths[0]
    report = json.loads(call("plan", path, "--device", "xpu", "--vram", "12GiB", "--ram", "20G", "--json")[1])
    assert not report["present"] and 0 <= 12 * GIB - sum(report["vram"].values()) < 3 * MIB
    copies = report["vram"]["experts"] + report["ram"]["pinned_experts"] + report["file_bytes"] - FLASH_EXPERTS
    assert 0.7 * GIB < copies < GIB, "one token's experts are in both tiers"
    assert 0 <= 20 * GIB - report["ram"]["pinned_experts"] < 3 * MIB
    table = call("plan", path, "--vram", "200GiB")[1]
    assert "a card that is not here" in table and "24,576 of 24,576 (100%)" in table
    code, out, err = call("plan", path, "--vram", "2GiB")
    assert (code, out, err.count("\n")) == (2, "", 1) and "short" in err
