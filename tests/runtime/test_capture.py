"""What may happen while a graph is captured."""

import time

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.stepped.background import Background
from tests.support import graphs
from tests.support.placement import WHOLE, cache_of
from tests.support.xpu import B580


def test_the_stand_ins_refuse_an_allocation_on_a_side_stream(xpu):
    xpu(B580)
    card, total = torch.device("xpu:0"), torch.zeros(4)

    def work():
        devices.SideStream(card).run(lambda: torch.empty(4))

    assert "allocates off the capture stream" in devices.capture(work, card, lambda replay: True).fault
    with pytest.raises(AssertionError, match="allocates off the capture stream"):
        graphs.Recorder(card).record(work)
    graphs.Recorder(card).record(lambda: devices.SideStream(card).run(lambda: total[:2].add_(1)))
    assert total.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("cpu_share", [0, 0.5], ids=["one graph", "a series"])
def test_a_cached_decode_step_allocates_on_the_capture_stream_alone(cpu_share, mixed, triton_device, monkeypatch):
    on_the_side, run = [], devices.SideStream.run

    def counting(stream, work, after=None):
        on_the_side.append(work)
        return run(stream, work, after)

    graphs.pretend_graphs(monkeypatch)
    monkeypatch.setattr(devices, "capture", graphs.capture)  # on a GPU too, where CUDA would allow it
    monkeypatch.setattr(devices.SideStream, "run", counting)
    options = {"expert_cache": WHOLE // 2, "cpu_share": cpu_share, "context": 16, "prefill": 8, "draft": None}
    options |= {"resident_experts": True, "verify_pipe": False}  # the interpreter cannot run on two threads
    with st.load(mixed, device=str(triton_device), **options) as llm:
        assert all(cache_of(llm)._fetched_by_device) and on_the_side


def test_background_copies_end_before_a_capture_begins(mixed, monkeypatch):
    """Their thread queues work on a side stream that the capture may join."""
    sent, delivered, unfinished = [], [], []
    send, deliver = Background.send, Background._deliver

    def counting(background):
        before = len(background._copies)
        send(background)
        sent.extend(background._copies[before:])

    def slowly(background, *orders):
        time.sleep(0.05)
        delivered.append(deliver(background, *orders))

    graphs.pretend_graphs(monkeypatch)
    record = devices.SegmentRecorder.record

    def watching(recorder, work):
        unfinished.append(len(sent) - len(delivered))
        return record(recorder, work)

    monkeypatch.setattr(Background, "send", counting)
    monkeypatch.setattr(Background, "_deliver", slowly)
    monkeypatch.setattr(devices.SegmentRecorder, "record", watching)
    options = {"expert_cache": WHOLE // 4, "ram": 0, "cpu_share": 0.7, "context": 64, "prefill": 40, "draft": None}
    st.load(mixed, **options).close()
    assert sent and unfinished == [0, 0, 0], "a decode step, and two lengths of a short prompt"
