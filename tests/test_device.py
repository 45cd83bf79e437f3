from types import SimpleNamespace

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.device import finding, pinning, vendor
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.gpu import sampling
from strata_triton.kernels.gpu.operands import uses_ptx
from strata_triton.modelfile import open_model
from strata_triton.models import read_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner.cards import find_cards
from strata_triton.runtime.planner.machine import Machine
from strata_triton.support import host, settings
from tests.support.xpu import stand_in

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("present", "expected"), [({"xpu", "cuda"}, "xpu:0"), ({"cuda"}, "cuda:0"), (set(), "cpu")])
def test_auto_prefers_xpu_then_cuda(present, expected, monkeypatch):
    monkeypatch.setattr(vendor, "count", lambda kind: int(kind in present))
    monkeypatch.setattr(devices, "is_integrated", lambda device: False)
    monkeypatch.setattr(finding, "is_too_old", lambda device: False)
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
        kernels_for(torch.device("cuda:0"))


def test_running_out_of_memory_is_our_error(device):
    with pytest.raises(st.StrataError, match="ran out of memory"), devices.using(device):
        torch.empty(1 << 60, dtype=torch.uint8, device=device)


def test_a_gpu_decodes_by_replaying_a_graph_and_launches_only_the_sampling(tiny, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        pytest.skip("needs a GPU")
    with st.load(tiny.gguf, device=str(triton_device), draft=None) as llm:
        expected = llm.generate("the fox", temperature=0, max_tokens=8).tokens
        stream = llm.stream("the fox", temperature=0, max_tokens=8)
        first = next(stream).tokens
        monkeypatch.setattr("strata_triton.kernels.gpu.launching._binaries", launched := {})  # by the kernel's id
        assert first + [token for chunk in stream for token in chunk.tokens] == expected
    assert launched and launched.keys() <= set(map(id, vars(sampling).values()))


def nvidia(major, minor):
    return SimpleNamespace(name="a GeForce", major=major, minor=minor)


@pytest.fixture
def cuda(xpu, monkeypatch):
    """Call it with some cards' properties to make them the machine's only GPUs."""

    def install(*cards, hip=None):
        xpu()
        monkeypatch.setattr(vendor, "_api", {"xpu": stand_in()[0], "cuda": stand_in(*cards)[0]}.get)
        monkeypatch.setattr(torch.version, "hip", hip)

    return install


@pytest.mark.parametrize(
    ("capability", "family", "overlaps", "has_warp_products"),
    [
        ((7, 5), "turing", False, False),
        ((8, 6), "cuda", False, True),
        ((9, 0), "hopper", True, True),
        ((12, 0), "cuda", True, True),
    ],
)
def test_nvidias_families(capability, family, overlaps, has_warp_products, cuda):
    cuda(nvidia(*capability))
    found = devices.family(CUDA), devices.overlaps_kernels(CUDA), devices.has_warp_products(CUDA)
    assert found == (family, overlaps, has_warp_products)


@pytest.mark.parametrize(("major", "architecture"), [(9, "gfx942"), (11, "gfx1100"), (12, "gfx1201")])
def test_an_amd_card_gets_nothing_of_nvidias(major, architecture, cuda):
    cuda(
        SimpleNamespace(name="a Radeon", major=major, minor=0, gcnArchName=architecture, total_memory=16 << 30),
        hip="7.2",
    )
    facts = devices.capabilities(CUDA)
    assert (facts["family"], facts["architecture"], facts["driver"]) == ("rocm", architecture, "HIP 7.2")
    assert not (uses_ptx(CUDA) or devices.overlaps_kernels(CUDA) or devices.has_warp_products(CUDA))


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_a_card_before_turing_is_refused_at_once(capability, cuda, tiny):
    cuda(nvidia(*capability))
    message = r"cuda:0 \(a GeForce\) has compute capability {}.{}, and the kernels need 7.5".format(*capability)
    with pytest.raises(st.StrataError, match=message):
        st.load(tiny.gguf)
    cuda(nvidia(*capability), nvidia(7, 5))
    assert devices.resolve("auto").index == 1


def test_an_old_card_may_lend_its_memory_but_not_compute(cuda, tiny, monkeypatch):
    cuda(nvidia(8, 6), nvidia(6, 1))
    monkeypatch.setattr(Machine, "of", lambda device: Machine(str(device), "cuda", 8 << 30, host.ram()))
    model = read_model(open_model(tiny.gguf))
    assert find_cards(model, LoadOptions(helpers=["cuda:1"]), Machine.of(CUDA)).helpers
    with pytest.raises(st.StrataError, match=r"compute capability 6\.1"):
        find_cards(model, LoadOptions(peer="cuda:1"), Machine.of(CUDA))


def test_a_buffer_that_cannot_be_pinned_is_pageable_with_a_warning(monkeypatch, caplog):
    def refusing(*shape, pin_memory=False, empty=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    pinning.warn_of_pageable_buffers.cache_clear()
    assert devices.host_buffer((3,), torch.uint8, torch.device("cuda:0")).shape == (3,)
    assert "no more memory can be pinned" in caplog.text


def test_a_patch_reaches_the_packages_own_calls_and_is_undone(monkeypatch):
    cpu = torch.device("cpu")
    with monkeypatch.context() as patch:
        patch.setattr(devices, "family", lambda device: "alchemist")
        assert devices.is_intel(cpu) and devices.largest_allocation(cpu) < 4 << 30
    assert not devices.is_intel(cpu) and devices.largest_allocation(cpu) > 4 << 30
