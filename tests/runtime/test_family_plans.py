"""The plans of full-size models that are dense, looped or windowed, or whose experts are large."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import strata_triton as st
from perf import synth_model
from strata_triton import device as devices
from strata_triton.kernels.gpu.launching import dry_run
from strata_triton.modelfile import open_model
from strata_triton.models import read_model
from strata_triton.models.batch import Mode
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner.layout import lay_out
from strata_triton.runtime.planner.machine import Machine
from strata_triton.runtime.prefill import prefill
from strata_triton.runtime.runner import Runner
from strata_triton.support import host
from strata_triton.support.sizes import GIB, MIB
from tests.support.allocator import BestFit

FFN = 17408


def planned(file, free=12 * GIB, taken=GIB, ram=100 * GIB, **options):
    machine = Machine("cuda:0", "cuda", free, host.Ram(ram, ram), taken=taken)
    return lay_out(read_model(file), LoadOptions(**options), machine)[1]


def write_dense(path, layers):
    """The header of Qwen3.8-27B in Q4_K, with an MTP block, before a hole."""
    spec = synth_model.MODELS["qwen36"]._replace(width=5120, attention=(24, 4, 256), gdn_heads=48, dense=("Q4_K",))
    spec = spec._replace(layers=64, gate_up={"Q4_K": 64}, down={"Q4_K": 64}, moe=(1, 1, FFN))
    tensors = [
        tensor._replace(name=tensor.name.replace("_exps", ""), shape=tensor.shape[-2:])
        for tensor in synth_model.tensors(spec, layers, True)
        if not re.search("shexp|gate_inp", tensor.name)
    ]
    keys = {key: value for key, value in synth_model.metadata(spec, layers, True).items() if "expert" not in key}
    keys = {key.replace("qwen35moe", "qwen35"): value for key, value in keys.items()}
    keys |= {"general.architecture": "qwen35", "qwen35.feed_forward_length": FFN}
    *offsets, size = np.cumsum([0, *(synth_model.padded(tensor.size) for tensor in tensors)]).tolist()
    os.truncate(path, path.write_bytes(synth_model.header(keys, tensors, offsets)) + size)
    return open_model(path)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_dense(tmp_path_factory.mktemp("dense") / "dense.gguf", 64)


def test_a_dense_model_is_resident_with_its_head(dense, caplog):
    plan = planned(dense, 23 * GIB)
    assert not plan.pools and plan.expert_bytes == 0 < plan.needs.draft_bytes and not caplog.text
    assert plan.prefill == 4096 and plan.context > 32768 and plan.device_bytes + plan.kv_spare <= plan.budget


def test_a_dense_model_that_does_not_fit_is_refused_with_the_remedies_that_can_help(dense):
    def refusal(free, **options):
        with pytest.raises(st.StrataError, match=r"which is [\d.]+ .iB short .* no experts that could stay") as error:
            planned(dense, free, **options)
        return str(error.value).split("; ")[-1].split(", or ")

    last = "use a smaller quantization or device 'cpu'"
    assert refusal(11 * GIB) == refusal(11 * GIB, vram="8GiB") == refusal(11 * GIB, draft="mtp") == [last]
    assert refusal(11 * GIB, taken=12 * GIB) == ["close what else uses the card", last]
    assert refusal(23 * GIB, context="128k", taken=0) == ["lower context", last]
    advised = int(re.fullmatch(r"raise vram to (\d+)MiB", refusal(23 * GIB, vram="11GiB")[0])[1]) * MIB
    assert planned(dense, 23 * GIB, vram=advised).device_bytes <= advised


@pytest.mark.skipif(bool(devices.gpus()), reason="the interpreter's dry runs are on the CPU")
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_chunks_buffers_count_the_dense_ffn(precision, tmp_path, triton_device, monkeypatch):
    def measure():
        runner = Runner(read_model(write_dense(tmp_path / "cut.gguf", 4)), options, show_progress=False)
        inputs = runner.reader.view(torch.empty(runner.reader.buffer_bytes(2048), dtype=torch.uint8), 2048)
        with BestFit() as allocator:
            prefill(runner.model, runner.experts.batch(Mode.PREFILL, inputs, 0, 2048), runner.kv_cache.layers)
        estimate = runner.plan.needs.chunk_bytes(2048, 2048, on_gpu=False, in_one_block=True)
        assert 4 * 2048 * FFN < allocator.high_water < estimate

    monkeypatch.setattr(devices, "upload", lambda array, device: torch.empty(array.shape, dtype=torch.uint8))
    options = LoadOptions(device="cpu", context=2048, precision=precision)
    dry_run(measure)


def test_looped_layers_get_three_times_the_share_of_the_slots_and_of_a_peer(hollow):
    plan = planned(hollow("inkling-mini"), 9 * GIB)
    assert plan.needs.visits == (*range(6), *[*range(6, 18)] * 3, *range(18, 24))
    assert all(
        abs(slots - plan.slot_counts[0] * plan.needs.passes[at]) <= 3 for at, slots in enumerate(plan.slot_counts)
    )

    machine = Machine.imagined("cuda", 8 * GIB, 100 * GIB)
    shared = lay_out(read_model(hollow("inkling-mini")), LoadOptions(peer="cuda:1@4GiB", ram=0), machine)[1]
    once, thrice = (shared.peer_experts[layer] / (128 - shared.kept[layer]) for layer in (0, 6))
    assert thrice == pytest.approx(3 * once, rel=0.15)


@pytest.mark.parametrize("name", ["gemma4-26b", "inkling-mini"])
def test_large_states_take_slots_only_while_their_sequences_run(name, hollow):
    plan, short = planned(hollow(name), vram="11GiB"), planned(hollow(name), vram="11GiB", context=8192)
    layout = plan.needs.layout
    assert plan.parallel == 8 and plan.context >= 65536 and plan.expert_bytes >= 0.96 * short.expert_bytes
    assert 160 * MIB < layout.state_bytes < plan.kv_bytes < 2 * layout.state_bytes
    assert plan.kv_limit >= max(8 * layout.bytes_for_context(4096), layout.bytes_for_context(plan.context))
    assert plan.prefix_cache >= 4 * layout.state_bytes


def test_large_experts_need_no_spare_slots_unless_the_context_borrows_nearly_all(hollow):
    plan = planned(hollow("gpt-oss-120b", 24), vram="11GiB")
    assert (plan.context, plan.spare_slots) == (131072, 0) and plan.expert_bytes > 8 * GIB
    left = (plan.expert_bytes - plan.kv_loan - 128 * MIB) // plan.needs.largest_expert
    assert left >= 8 * 4 + 8 * 23, "a step of 8 rows, beside each other layer's background copies"
    longer = replace(plan, context=2 * plan.context)
    assert longer.kv_loan > plan.kv_loan and longer.spare_slots == 8 * 4
