"""The step loop: its queue, its counters, and how deep a kernel's launch lies in it."""

import sys
import threading
import traceback
from pathlib import Path

import pytest

import strata_triton as st
from strata_triton.api import Listener, joined
from strata_triton.options import Sampling
from strata_triton.runtime.experts.manager import ExpertManager
from strata_triton.runtime.planner.plan import Plan
from strata_triton.runtime.sampler import Sampler
from tests.support.cards import CACHED, split_short_chunks
from tests.support.internals import counters_of
from tests.support.placement import tokens
from tests.support.serving import wait_until
from tests.support.talking import Gate

PACKAGE = str(Path(st.__file__).parent)


def submit(llm, ids, **sampling):
    listener = Listener()
    llm.submit(llm.make_request(ids, Sampling(**{"temperature": 0, "max_tokens": 5} | sampling)), listener)
    return listener


def has_ended(listener):
    return bool(listener.errors or (listener.chunks and listener.chunks[-1].finish_reason))


def test_submitted_replies_equal_generated_ones_and_one_that_fails_takes_no_other_with_it(mixed, monkeypatch):
    edits = Sampler.edits

    def failing(sampler, *arguments):
        if sampler.options.seed == 13:
            raise st.StrataError("broken")
        return edits(sampler, *arguments)

    with st.load(mixed, **CACHED, precision="exact") as llm:
        expected = [llm.generate(tokens(50, seed), temperature=0, max_tokens=5).tokens for seed in (1, 2)]
        monkeypatch.setattr(Sampler, "edits", failing)
        first, broken, last = submit(llm, tokens(50, 1)), submit(llm, tokens(9), seed=13), submit(llm, tokens(50, 2))
        wait_until(lambda: has_ended(last))
        assert [joined(listener.take()).tokens for listener in (first, last)] == expected
        with pytest.raises(st.StrataError, match="broken"):
            broken.take()


def test_a_waiting_reply_that_is_cancelled_ends_before_the_running_one(mixed, monkeypatch):
    with st.load(mixed, **CACHED, draft=None) as llm:
        gate, cancel = Gate(monkeypatch, llm.engine.speculator, "propose"), threading.Event()
        running, waiting = submit(llm, tokens(9), logit_bias={5: 100}), submit(llm, tokens(9, 1), cancel=cancel)
        gate.wait_for_arrival()
        cancel.set()
        gate.let_through(1)
        wait_until(lambda: has_ended(waiting))
        assert not has_ended(running) and joined(waiting.take()).finish_reason == "cancelled"
        gate.let_through()
        wait_until(lambda: has_ended(running))
        assert joined(running.take()).tokens == [5] * 5


def test_closing_ends_the_replies_that_wait(mixed):
    llm = st.load(mixed, **CACHED)
    with llm._driver.lock:  # so that it cannot start
        listener = submit(llm, tokens(9))
        llm.close()
    with pytest.raises(st.StrataError, match="closed"):
        listener.take()


@pytest.mark.parametrize("group", [1, 2])
def test_a_prompt_that_is_cancelled_keeps_its_finished_batches(group, mixed, monkeypatch):
    """A single chunk runs to its end. A group stops at its next block, so here the second one is cancelled."""
    monkeypatch.setattr(Plan, "group_size", lambda *_, **__: group)
    with st.load(mixed, **CACHED | {"prefill": 40 // group}) as llm:
        expected, cancel, prepare = llm.logits(tokens(60, 1)), threading.Event(), ExpertManager.prepare_chunk
        earlier = iter(range(1, group))
        with monkeypatch.context() as patch:
            patch.setattr(
                ExpertManager, "prepare_chunk", lambda *given: (next(earlier, 0) or cancel.set(), prepare(*given))
            )
            assert llm.generate(tokens(100), cancel=cancel).finish_reason == "cancelled"
        assert llm.generate(tokens(100), max_tokens=2).stats.cached_tokens == 40
        assert llm.logits(tokens(60, 1)).equal(expected)


def test_a_steps_statistics_cost_no_further_wait_for_the_device(mixed, monkeypatch):
    totals, count = [], ExpertManager.count_misses
    with st.load(mixed, **CACHED, draft=None) as llm:
        monkeypatch.setattr(
            ExpertManager, "count_misses", lambda experts, total=None: count(experts, totals.append(total) or total)
        )
        replies = llm.generate_batch([tokens(9), tokens(9, 1)], max_tokens=20, logit_bias={5: 100})
        assert sum(reply.stats.expert_misses for reply in replies) == counters_of(llm).expert_misses > 0
    assert len(totals) >= 19 and None not in totals


def our_frames(frame):
    """Without comprehensions, which are frames only before Python 3.12."""
    codes = [outer.f_code for outer, _ in traceback.walk_stack(frame) if outer.f_code.co_filename.startswith(PACKAGE)]
    return [code.co_name for code in reversed(codes) if not code.co_name.endswith("comp>")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"expert_cache": "30KiB", "ram": "1MiB", "prompt_path": "xmx-staged"},
        {"expert_cache": "30KiB", "ram": "60KiB", "cpu_share": 0.5},
        {"expert_cache": "15KiB", "ram": 0, "peer": "{}@2GiB"},
    ],
    ids=["resident", "pinned", "the file and the CPU", "peer"],
)
def test_a_kernel_launch_is_at_most_14_frames_deep(options, headed_models, triton_device, monkeypatch):
    """Without graphs, so that a decode step's launches count too. The model has every kind of layer."""
    from strata_triton.kernels.gpu import launching

    deepest = []

    class Watched(dict):
        def get(self, kernel):
            """Every launch begins with this look-up."""
            deepest[:] = max(deepest, our_frames(sys._getframe()), key=len)
            return super().get(kernel)

    split_short_chunks(monkeypatch)
    monkeypatch.setattr(st.device.PiecewiseGraph, "capture", lambda *_, **__: False)
    if "peer" in options:
        options = options | {"peer": options["peer"].format(triton_device)}
    usual = {"device": str(triton_device), "context": 64, "draft": "mtp", "spec": 2, "cpu_share": 0, "parallel": 1}
    with st.load(headed_models("qwen4exp").gguf, **usual | options) as llm:
        monkeypatch.setattr(launching, "_binaries", Watched(launching._binaries))
        llm.generate(tokens(44), max_tokens=3, logit_bias={5: 100})
    assert 10 < len(deepest) <= 14 and deepest[-1] == "launch", deepest
