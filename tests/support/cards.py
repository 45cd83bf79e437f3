"""Budgets for second cards in the tests, and ways to change their timing."""

import contextlib

import torch

from strata_triton import device as devices
from strata_triton.modelfile import open_model
from strata_triton.options import LoadOptions
from strata_triton.runtime import micro_batches
from strata_triton.runtime.planner.plan import Plan
from strata_triton.tools.plan_report import plan_report
from tests.support.placement import WHOLE

SMALL = {"context": 128, "prefill": 40, "short_read": 0, "cpu_share": 0}
CACHED = SMALL | {"expert_cache": WHOLE // 4, "ram": 0}


def sized(model, device, role, expert_bytes, /, **options):
    """The name of a card that has room for so many bytes of experts."""
    named = {"peer": f"{device}@2GiB"} if role == "peer" else {"helpers": [f"{device}@1GiB"]}
    (card,) = plan_report(open_model(model), LoadOptions(**options | named | {"device": str(device)}))["cards"]
    return f"{device}@{card['vram_bytes'] - card['vram']['experts'] + expert_bytes}"


def split_short_chunks(monkeypatch):
    """On any backend."""
    monkeypatch.setattr(micro_batches, "SHORTEST", 41)
    monkeypatch.setattr(micro_batches.ChunkSplitter, "_learn", lambda *_: None)
    monkeypatch.setattr(Plan, "splits_chunks", property(lambda plan: plan.peers_prefill))
    monkeypatch.setattr("strata_triton.runtime.runner.LENGTHS", ())


def delay(monkeypatch, stream, milliseconds=1.0):
    """On NVIDIA's cards: all work starts late there. None is the main stream, at each of its fences."""
    current, renew, main = devices.SideStream.current, devices.Fence.renew, torch.cuda.current_stream()

    def sleep():
        torch.cuda._sleep(int(milliseconds * 2e6))

    @contextlib.contextmanager
    def late_current(side, after=None):
        with current(side, after):
            if side is stream:
                sleep()
            yield

    def late_renew(fence, given=None):
        renew(fence, given)
        if torch.cuda.current_stream() == main:
            sleep()

    patch = (devices.SideStream, "current", late_current) if stream else (devices.Fence, "renew", late_renew)
    monkeypatch.setattr(*patch)
