from types import SimpleNamespace

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton import settings
from strata_triton.device import pinning, vendor
from strata_triton.kernels.backend import backend_for


@pytest.mark.parametrize(("present", "expected"), [({"xpu", "cuda"}, "xpu:0"), ({"cuda"}, "cuda:0"), (set(), "cpu")])
def test_auto_prefers_xpu_then_cuda(present, expected, monkeypatch):
    monkeypatch.setattr(vendor, "count", lambda kind: int(kind in present))
    monkeypatch.setattr(devices, "is_integrated", lambda device: False)
    for api in (torch.xpu, torch.cuda):
        monkeypatch.setattr(api, "current_device", lambda: 0)
    assert devices.resolve("auto") == torch.device(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [("xpu:0", "XPU build of torch"), ("cuda:2", "cuda:0 to cuda:1"), ("mps", "must be 'auto'"), (0, "must be 'auto'")],
)
def test_a_wrong_device_names_the_remedy(name, message, monkeypatch):
    monkeypatch.setattr(vendor, "count", {"xpu": 0, "cuda": 2}.get)
    monkeypatch.setattr(devices, "torch_build", lambda: "CUDA")
    with pytest.raises(st.StrataError, match=message):
        devices.resolve(name)


def test_the_interpreter_is_refused_on_a_gpu(monkeypatch):
    monkeypatch.setattr(settings, "current", lambda: settings.Settings(interpret=True))
    with pytest.raises(st.StrataError, match="TRITON_INTERPRET"):
        backend_for(torch.device("cuda:0"))


def test_running_out_of_memory_is_our_error(device):
    with pytest.raises(st.StrataError, match="ran out of memory"), devices.using(device):
        torch.empty(1 << 60, dtype=torch.uint8, device=device)


def test_a_gpu_decodes_by_replaying_a_graph(tiny, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        pytest.skip("needs a GPU")
    with st.load(tiny.gguf, device=str(triton_device)) as llm:
        expected = llm.generate("the fox", temperature=0, max_tokens=8).tokens
        stream = llm.stream("the fox", temperature=0, max_tokens=8)
        first = next(stream).tokens
        for launcher in ("triton.JITFunction.run", "triton.compiler.CompiledKernel.__getitem__"):
            monkeypatch.setattr(launcher, None)  # any launch from Python would now fail
        assert first + [token for chunk in stream for token in chunk.tokens] == expected


@pytest.mark.parametrize(
    ("kind", "properties", "family"),
    [
        ("xpu", {"has_subgroup_matrix_multiply_accumulate": True, "sub_group_sizes": [16, 32]}, "battlemage"),
        ("xpu", {"has_subgroup_matrix_multiply_accumulate": True, "sub_group_sizes": [8, 16, 32]}, "alchemist"),
        ("xpu", {"has_subgroup_matrix_multiply_accumulate": False, "sub_group_sizes": [16, 32]}, "alchemist"),
        ("cuda", {"major": 9}, "hopper"),
        ("cuda", {"major": 12}, "cuda"),
    ],
)
def test_families(kind, properties, family, monkeypatch):
    monkeypatch.setattr(getattr(torch, kind), "get_device_properties", lambda device: SimpleNamespace(**properties))
    assert devices.family.__wrapped__(torch.device(kind, 0)) == family


def test_a_buffer_that_cannot_be_pinned_is_pageable_with_a_warning(monkeypatch, caplog):
    def refusing(*shape, pin_memory=False, empty=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    pinning._warn_of_pageable_buffers.cache_clear()
    assert devices.host_buffer((3,), torch.uint8, torch.device("cuda:0")).shape == (3,)
    assert "no more memory can be pinned" in caplog.text


def test_a_patch_reaches_the_packages_own_calls_and_is_undone(monkeypatch):
    cpu = torch.device("cpu")
    with monkeypatch.context() as patch:
        patch.setattr(devices, "family", lambda device: "alchemist")
        assert devices.is_intel(cpu) and devices.largest_allocation(cpu) < 4 << 30
    assert not devices.is_intel(cpu) and devices.largest_allocation(cpu) > 4 << 30
