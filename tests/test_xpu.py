"""The XPU branch of `device`, against a stand-in."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.device import vendor
from tests.support.graphs import capture_on
from tests.support.xpu import A770, B580, GIB, LUNAR_LAKE, card, pretend_target, stand_in

XPU = torch.device("xpu", 0)


def parameters(function):
    return [(name, value.default, value.kind) for name, value in inspect.signature(function).parameters.items()]


@pytest.mark.skipif(not hasattr(torch.xpu, "XPUGraph"), reason="the stand-in follows torch 2.11 and later")
def test_the_stand_in_has_torchs_signatures():
    for name, member in vars(stand_in(B580)[0]).items():
        real = getattr(torch.xpu, name)
        assert parameters(member) == parameters(real), name
        for method in [method for method in vars(member) if inspect.isclass(member) and not method.startswith("_")]:
            assert parameters(getattr(member, method)) == parameters(getattr(real, method)), f"{name}.{method}"


def test_the_stand_ins_cards_have_torchs_properties():
    stub = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text(encoding="utf-8")
    real = re.findall(r"(\w+):", re.search(r"class _XpuDeviceProperties:\n((?: +.*\n)+)", stub)[1])
    assert set(vars(B580)) - set(real) <= {"is_integrated_gpu", "device_id"}  # older releases lack these


@pytest.mark.parametrize("unknown", [[], ["is_integrated_gpu"], ["is_integrated_gpu", "device_id"]])
@pytest.mark.parametrize(
    ("integrated", "discrete"),
    [
        (LUNAR_LAKE, B580),
        (card("UHD Graphics 770", 0x4680, 30, [8, 16, 32], True), A770),
        (card("Arc(TM) B390 GPU", 0xB080, 30, [16, 32], True), card("Graphics [0xe20b]", 0xE20B, 12, [16, 32])),
        (card("Graphics [0x7d67]", 0x7D67, 30, [8, 16], True), card("Arc(TM) Pro B60 Graphics", 0xE211, 24, [16])),
    ],
)
def test_a_discrete_card_is_preferred(integrated, discrete, unknown, xpu):
    known = [{k: v for k, v in vars(gpu).items() if k not in unknown} for gpu in (integrated, discrete)]
    xpu(*(SimpleNamespace(**properties) for properties in known))
    assert [str(devices.resolve(name)) for name in ("auto", "xpu", "xpu:0")] == ["xpu:1", "xpu:1", "xpu:0"]


def test_among_equals_the_current_card_is_taken_and_an_integrated_one_beats_the_cpu(xpu):
    xpu(B580, A770).current = 1
    assert devices.resolve("auto").index == 1
    xpu(LUNAR_LAKE)
    assert devices.resolve("auto") == XPU


def test_what_is_said_of_each_family(xpu):
    xpu(B580, A770)
    first, second = map(devices.capabilities, devices.gpus())
    assert (first["family"], first["float64"], first["vram_mib"], first["free_mib"]) == (
        "battlemage",
        True,
        12288,
        11264,
    )
    assert (second["family"], second["float64"], second["graphs"]) == ("alchemist", False, True)
    assert devices.name_and_driver(XPU) == (B580.name, B580.driver_version)
    assert devices.describe(XPU) == f"xpu:0 ({B580.name})"
    assert [devices.largest_allocation(gpu) < 4 * GIB for gpu in devices.gpus()] == [False, True]


@pytest.mark.parametrize("has_ocloc", [True, False])
@pytest.mark.parametrize(
    ("properties", "family"),
    [
        (B580, "battlemage"),
        (LUNAR_LAKE, "battlemage"),
        (A770, "alchemist"),
        (card("Arc(TM) Graphics", 0x7D55, 30, [8, 16, 32], True), "alchemist"),
        (card("Data Center GPU Max 1550", 0x0BD5, 64, [16, 32]), "battlemage"),
        (card("Data Center GPU Max 1550VG", 0x0BD4, 64, [16, 32]), "alchemist"),  # ocloc lists no matrix unit for it
    ],
)
def test_the_family_does_not_depend_on_torchs_flag(properties, family, has_ocloc, xpu):
    xpu(SimpleNamespace(**vars(properties) | {"has_subgroup_matrix_multiply_accumulate": has_ocloc}))
    assert devices.family(XPU) == family


@pytest.mark.parametrize(
    ("properties", "sees_dpas", "warns"), [(B580, False, True), (B580, True, False), (A770, False, False)]
)
def test_a_load_warns_if_triton_does_not_see_the_matrix_unit(properties, sees_dpas, warns, xpu, monkeypatch, caplog):
    from strata_triton.kernels.parity import preparing, selftest

    xpu(properties)
    pretend_target(monkeypatch, sees_dpas)
    monkeypatch.setattr(selftest, "compile_and_check", lambda *_: None)
    preparing.prepare(print, 16, 4, 2, XPU, False)
    assert ("does not see the matrix unit" in caplog.text and "intel-ocloc" in caplog.text) == warns


def test_streams_events_and_pinned_memory(xpu):
    state, second = xpu(B580, A770), torch.device("xpu", 1)
    with devices.using(second):
        before, state.clock = devices.Moment(second), 2.5
        assert (state.current, before.milliseconds_to(devices.Moment(second))) == (1, 2.5)
        devices.synchronize(second)
        devices.release_cached(second)
    assert (state.current, state.calls) == (0, ["synchronize", "empty_cache"])
    with mock.patch("torch.empty") as empty:
        devices.host_buffer((3,), torch.uint8, XPU)
    assert empty.call_args.kwargs["pin_memory"]


def test_level_zeros_lack_of_memory_is_our_error(xpu):
    xpu(B580)
    with pytest.raises(st.StrataError, match="xpu:0 ran out of memory"), devices.using(XPU):
        raise RuntimeError("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)")


def test_believable_free_memory_is_used(xpu, caplog):
    xpu(B580).reserved = 2 * GIB
    assert (devices.free_bytes(XPU), devices.used_vram_bytes(XPU), caplog.text) == (9 * GIB, 3 * GIB, "")


@pytest.mark.parametrize(
    "memory",
    [
        pytest.param(RuntimeError("The device doesn't support querying the available free memory."), id="missing"),
        pytest.param((0, 12 * GIB), id="nothing"),
        pytest.param((12 * GIB, 12 * GIB), id="always all"),
        pytest.param((11 * GIB, 12 * GIB), id="more than we have left"),
        pytest.param((2**64 - GIB, 12 * GIB), id="wrapped around"),
        pytest.param((40 * GIB, 64 * GIB), id="the host's"),
    ],
)
def test_absurd_free_memory_gives_way_to_an_estimate(memory, xpu, caplog):
    state = xpu(B580)
    state.memory, state.reserved = memory, 2 * GIB
    assert devices.free_bytes(XPU) == pytest.approx(8.8 * GIB)
    assert "8.8 GiB are assumed" in caplog.text
    assert devices.used_vram_bytes(XPU) is None


@pytest.mark.parametrize(
    ("behaviour", "warning"),
    [
        ("faithful", None),
        ("records nothing", "a replayed graph differs from an eager run"),
        ("replays only once", "a replayed graph differs from an eager run"),
        ("refuses", "cannot be captured (RuntimeError: wait cannot be called for a queue which is recording)"),
        ("absent", "has no XPU graphs"),
    ],
)
def test_decoding_uses_a_graph_only_if_it_matches_an_eager_step(behaviour, warning, xpu, tiny, monkeypatch, caplog):
    options = {"device": "cpu", "temperature": 0, "max_tokens": 6}
    expected, state = st.generate(tiny.gguf, "the fox", **options).tokens, xpu(B580)
    stream = state.stream

    def replays(work):
        def replay():
            if behaviour == "faithful" or (behaviour == "replays only once" and state.calls.count("replay") == 1):
                work()

        state.on_replay = replay

    if behaviour == "refuses":
        state.refusal = RuntimeError("wait cannot be called for a queue which is recording")
    if behaviour == "absent":
        del vendor.api(XPU).XPUGraph
    capture_on(XPU, monkeypatch, replays)
    with st.load(tiny.gguf, device=options.pop("device"), draft=None) as llm:  # the stand-in holds one graph
        state.calls.clear()
        assert llm.generate("the fox", **options).tokens == expected
    assert state.stream is stream
    assert state.calls.count("replay") == (0 if warning else len(expected) - 1)
    assert ("runs eagerly" in caplog.text and warning in caplog.text) if warning else not caplog.text


def test_a_side_stream_waits_and_is_waited_for(xpu):
    state = xpu(B580)
    main, side, inside = state.stream, devices.SideStream(XPU), []
    with side.current(after=devices.Fence(XPU)):
        inside.append(state.stream)
    done = side.fence()
    done.wait()
    done.synchronize()
    assert state.calls == [(*inside, "waits for", main), *((who, "waits for", *inside) for who in (main, "the host"))]
    with pytest.raises(KeyError), side.current():
        raise KeyError
    assert inside != [main] and state.stream is main


@pytest.mark.parametrize("version", [(3, 6), (3, 7)])
def test_kernels_are_kept_from_pinned_memory_unless_they_can_read_it(version, xpu, monkeypatch, caplog):
    from strata_triton.kernels.expert_shape import Part
    from strata_triton.kernels.parity import preparing
    from strata_triton.kernels.parity.check import Verdict
    from strata_triton.kernels.parity.placement import Fetch
    from strata_triton.support.ggml_types import BY_NAME

    xpu(B580)
    monkeypatch.setattr(preparing, "triton_version", lambda: version)
    monkeypatch.setattr(Fetch, "run", lambda check, device: Verdict(1.0, "differs from its reference"))
    assert not preparing.reads_host_memory(XPU, Part(BY_NAME["Q8_0"], 8, 32, 0, 0))
    assert "the host serves misses" in caplog.text and ("from 3.7 on" in caplog.text) == (version < (3, 7))
