import re

import pytest

import strata_triton as st
from strata_triton.api import TIERS
from strata_triton.runtime.runner import Runner
from tests.support.placement import EXPERTS, WHOLE, tokens
from tests.support.serving import serving
from tests.support.talking import Gate

expect = pytest.importorskip("playwright.sync_api").expect

PIXELS = "map => [...map.getContext('2d').getImageData(0, 0, map.width, map.height).data]"


def test_the_monitor_follows_requests_and_maps_the_tiers(visit, mixed, monkeypatch):
    options = {"device": "cpu", "context": 256, "parallel": 1, "expert_cache": WHOLE // 4, "ram": WHOLE // 2}
    with st.load(mixed, draft="ngram", **options) as llm, serving(llm) as served:
        page, gate = visit(served, "#monitor"), Gate(monkeypatch, Runner, "run")
        expect(page.locator("#decode")).to_have_text("idle")
        body = {"prompt": tokens(20) + [7] * 20, "max_tokens": 40, "logit_bias": {"7": 100}}
        try:
            connections = [served.send("/v1/completions", body) for _ in range(2)]
            gate.let_through(4)
            expect(page.locator("#peak")).to_have_text(re.compile(r"up to [\d.,]+ tok/s"))  # of the live speeds
            expect(page.locator("#running, #running-note")).to_have_text(["1 running", "1 waiting"])
            expect(page.locator("#requests td:nth-child(2)")).to_have_text(["replying", "waiting"])
            expect(page.locator("#kv-note")).to_have_text(re.compile(r"; [45]\d tokens"))
        finally:
            gate.let_through()
        assert [connection.getresponse().status for connection in connections] == [200, 200]
        expect(page.locator("#running, #drafts")).to_have_text(["0 running", "100%"])

        activity = llm.watch()()
        places = {"vram": "VRAM", "ram": "RAM", "file": "the file"}
        counts = [f"{(activity.tiers == TIERS.index(tier)).sum()} in {place}" for tier, place in places.items()]
        expect(page.locator("#legend li")).to_have_text(counts)
        page.get_by_label("Hottest first").uncheck()
        pixels = page.locator("#map").evaluate(PIXELS)
        red, _, blue, strength = (pixels[channel::4] for channel in range(4))
        hues = ["vram" if b > r + 60 else "ram" if r > b + 60 else "file" for r, b in zip(red, blue, strict=True)]
        assert hues == [TIERS[tier] for tier in activity.tiers.flat]
        assert strength[activity.uses[0].argmax()] == max(strength[:EXPERTS]) > min(strength[:EXPERTS])

        page.keyboard.press("Tab")
        for key in ("ArrowRight", "ArrowDown", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#cell")).to_contain_text(f"Layer 1, expert 2: in {places[TIERS[activity.tiers[1, 2]]]}")
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")
