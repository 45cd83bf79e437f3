"""Budgets for second cards in the tests, and ways to look into them."""

import torch

from strata_triton import device as devices
from strata_triton.modelfile import open_model
from strata_triton.runtime.cards import cutting
from strata_triton.runtime.cards.peer import WithPeer
from strata_triton.runtime.options import LoadOptions
from strata_triton.runtime.plan import Plan
from strata_triton.runtime.preview import preview
from tests.support.placement import WHOLE, cache_of

SMALL = {"context": 128, "prefill": 40, "short_read": 0, "cpu_share": 0}
CACHED = SMALL | {"expert_cache": WHOLE // 4, "ram": 0}


def sized(model, device, role, expert_bytes, /, **options):
    """The name of a card that has room for so many bytes of experts."""
    named = {"peer": f"{device}@1GiB"} if role == "peer" else {"helpers": [f"{device}@1GiB"]}
    (card,) = preview(open_model(model), LoadOptions(**options | named | {"device": str(device)}))["cards"]
    return f"{device}@{card['vram_bytes'] - card['vram']['experts'] + expert_bytes}"


def own_side(llm):
    experts = cache_of(llm)
    return experts.own if isinstance(experts, WithPeer) else experts


def links(llm):
    helpers = [helper.link for helper in getattr(own_side(llm), "_helpers", [])]
    return [cache_of(llm)._link, *helpers] if isinstance(cache_of(llm), WithPeer) else helpers


def side_streams(llm):
    """By name, all that the second cards' work goes through."""
    streams = {"ring": own_side(llm)._side} if hasattr(own_side(llm), "_side") else {}
    for link in links(llm):
        lanes = {"out": link.outward, "home": link.homeward}
        streams |= {f"{link.name} {name} {end}": lane.streams[end] for name, lane in lanes.items() for end in (0, 1)}
        streams[link.name] = link.stream
    return streams


def cut_short_chunks(monkeypatch):
    """On any backend."""
    monkeypatch.setattr(cutting, "SHORTEST", 41)
    monkeypatch.setattr(cutting.Cutter, "_learn", lambda *_: None)
    monkeypatch.setattr(Plan, "cuts_chunks", property(lambda plan: plan.exchanges))
    monkeypatch.setattr("strata_triton.runtime.engine.LENGTHS", ())


def delay(monkeypatch, stream, milliseconds=1.0):
    """On NVIDIA's cards: all work starts late there. None is the main stream, at each of its fences."""
    run, renew, main = devices.SideStream.run, devices.Fence.renew, torch.cuda.current_stream()

    def sleep():
        torch.cuda._sleep(int(milliseconds * 2e6))

    def late_run(own, work, after=None):
        return run(own, (lambda: (sleep(), work())) if own is stream else work, after)

    def late_renew(fence, given=None):
        renew(fence, given)
        if torch.cuda.current_stream() == main:
            sleep()

    monkeypatch.setattr(*((devices.SideStream, "run", late_run) if stream else (devices.Fence, "renew", late_renew)))
