"""What may happen while a graph is captured."""

import time

import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import startup
from strata_triton.runtime.experts.cpu.background import BackgroundCopies
from tests.support import graphs
from tests.support.internals import decode_pieces, store_of
from tests.support.placement import LAYERS, WHOLE
from tests.support.xpu import B580


def test_the_stand_ins_refuse_an_allocation_on_a_side_stream(xpu):
    xpu(B580)
    card, total = torch.device("xpu:0"), torch.zeros(4)

    def allocating(breaks):
        with devices.SideStream(card).current():
            torch.empty(4)

    def in_place(breaks):
        with devices.SideStream(card).current():
            total[:2].add_(1)

    graph = devices.PiecewiseGraph(allocating, card)
    assert not graph.capture(lambda run: None) and "allocates off the capture stream" in graph.fault
    with pytest.raises(AssertionError, match="allocates off the capture stream"):
        graphs.record(allocating, card, None)
    graphs.record(in_place, card, None)
    assert total.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("cpu_share", [0, 0.5], ids=["one graph", "pieces"])
def test_a_cached_decode_step_allocates_on_the_capture_stream_alone(
    cpu_share, mixed, triton_device, monkeypatch, caplog
):
    on_the_side, current = [], devices.SideStream.current

    def guarded(record, work):  # on a GPU too, where CUDA would allow it
        with monkeypatch.context() as patch:
            patch.setattr(
                devices.SideStream, "current", lambda *given, **named: on_the_side.append(1) or current(*given, **named)
            )
            with graphs.capturing():
                return record()

    graphs.pretend_graphs(monkeypatch)
    graphs.around_recording(monkeypatch, guarded)
    options = {"expert_cache": WHOLE // 2, "cpu_share": cpu_share, "context": 16, "prefill": 8, "draft": None}
    options |= {
        "resident_experts": True,
        "verify_pipe": False,
        "parallel": 1,
    }  # the interpreter cannot run on two threads
    with st.load(mixed, device=str(triton_device), **options) as llm:
        assert all(store_of(llm).fetched_by_kernel) and on_the_side
        assert decode_pieces(llm) == (1 + 2 * LAYERS if cpu_share else 1) and "eagerly" not in caplog.text


def test_background_copies_end_before_a_capture_begins(mixed, monkeypatch):
    """Their thread uses the card, and fills slots that the next run counts on."""
    sent, delivered, unfinished = [], [], []
    send, deliver = BackgroundCopies.send, BackgroundCopies._deliver

    def counting(background):
        before = len(background._copies)
        send(background)
        sent.extend(background._copies[before:])

    def slowly(background, *copy_list):
        time.sleep(0.05)
        delivered.append(deliver(background, *copy_list))

    def watching(record, work):
        unfinished.append(len(sent) - len(delivered))
        return record()

    graphs.pretend_graphs(monkeypatch)
    graphs.around_recording(monkeypatch, watching)
    monkeypatch.setattr(startup, "reads_host_memory", lambda *_: False)
    monkeypatch.setattr(BackgroundCopies, "send", counting)
    monkeypatch.setattr(BackgroundCopies, "_deliver", slowly)
    options = {"expert_cache": WHOLE // 4, "ram": WHOLE, "cpu_share": 0.7, "context": 64, "prefill": 40, "draft": None}
    st.load(mixed, parallel=1, **options).close()
    assert sent and unfinished == [0, 0, 0], "a decode step, and two lengths of a short prompt"
