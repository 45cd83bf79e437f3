"""A step is launched before the last one is reported. That changes no reply, no ending and no checkpoint."""

import threading
import time

import numpy as np
import pytest

import strata_triton as st
from strata_triton.modelfile.shards import MappedTensor
from strata_triton.models import inputs
from strata_triton.runtime.output import Reply
from tests.support.drafts import rig
from tests.support.graphs import pretend_graphs
from tests.support.internals import checkpoints_of, runner_of
from tests.support.placement import tokens

PROMPT, SAMPLING = tokens(12), {"seed": 3, "frequency_penalty": 2}
OPTIONS = {"context": 64, "parallel": 2, "precision": "exact"}


@pytest.fixture
def flash(headed_models):
    return headed_models("qwen4exp").gguf


@pytest.fixture
def whole(flash, monkeypatch):
    """The chunks of a reply without graphs or drafts. Later loads have graphs."""
    with st.load(flash, draft=None, **OPTIONS) as llm:
        llm.tokenizer.end_tokens = set()
        chunks = list(llm.stream(PROMPT, max_tokens=20, **SAMPLING))
    pretend_graphs(monkeypatch)
    return chunks


def loaded(path, **options):
    llm = st.load(path, **OPTIONS | options)
    llm.tokenizer.end_tokens = set()
    return llm


def ids_of(chunks):
    return [token for chunk in chunks for token in chunk.tokens]


@pytest.mark.parametrize(
    "options", [{}, {"expert_cache": "40KiB", "ram": "1MiB", "cpu_share": 0}], ids=["resident", "cached"]
)
def test_a_token_is_detokenized_after_the_next_step_is_launched(options, flash, whole, monkeypatch):
    with loaded(flash, draft=None, **options) as llm:
        order, run, add_chunk = [], runner_of(llm).run, Reply._add_chunk
        monkeypatch.setattr(runner_of(llm), "run", lambda batch: order.append("r") or run(batch))
        monkeypatch.setattr(Reply, "_add_chunk", lambda *given: order.append("c") or add_chunk(*given))
        found = list(llm.stream(PROMPT, max_tokens=20, **SAMPLING))
    assert [(chunk.text, chunk.tokens) for chunk in found] == [(chunk.text, chunk.tokens) for chunk in whole]
    assert "".join(order).lstrip("r") == "c" + "r" + "rc" * 18 + "c"  # the prompt may take several chunks


def test_a_stop_string_ends_the_reply_at_its_token_and_checkpoint(flash, whole):
    with loaded(flash, draft="ngram") as llm:
        rig(llm, PROMPT + ids_of(whole), wrong=0.3)
        for end in [at + 1 for at, chunk in enumerate(whole) if chunk.text.isascii() and chunk.text][1:5]:
            stop = "".join(chunk.text for chunk in whole[:end])
            assert llm.generate(PROMPT, stop=stop, **SAMPLING).tokens == ids_of(whole[:end])
            assert len(checkpoints_of(llm)[-1].ids) == len(PROMPT) + end - 1 and not llm.engine._running
        assert end > 4


@pytest.mark.parametrize("way", ["cancel", "drop", "close"])
def test_a_reply_that_ends_with_a_step_under_way_leaves_a_sound_checkpoint(way, flash, whole, tmp_path):
    cancel, ids = threading.Event(), PROMPT + ids_of(whole)
    with loaded(flash, draft="mtp") as llm:
        expected = llm.logits(ids)[-1].log_softmax(0).max().item()
        stream = llm.stream(PROMPT, cancel=cancel, **SAMPLING)
        read = [next(stream) for _ in range(5)]
        (sequence,), checkpoints = llm.engine.admission.running, checkpoints_of(llm)
        assert llm.engine._running
        if way == "cancel":
            cancel.set()
            read += stream
            assert read[-1].finish_reason == "cancelled" and PROMPT + ids_of(read) == sequence.ids
        stream.close()
        if way == "close":
            llm.close()
            assert checkpoints[-1].ids.tolist() == sequence.ids[:-1] == ids[: len(sequence.ids) - 1] != ids[:16]
            return
        again = llm.generate(ids, temperature=0, max_tokens=1, logprobs=0)
    assert again.stats.cached_tokens == len(sequence.ids) - 1 > len(PROMPT) + 4
    assert again.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)


def test_an_interrupted_launch_loses_no_token(flash, whole, monkeypatch):
    with loaded(flash, draft="mtp") as llm:
        stream, run = llm.stream(PROMPT, max_tokens=20, **SAMPLING), runner_of(llm).run
        read = [next(stream) for _ in range(3)]

        def interrupted(batch):
            run(batch)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runner_of(llm), "run", interrupted)
            llm.engine.step()
        assert ids_of([*read, *stream]) == ids_of(whole)


def test_a_listener_that_fails_takes_no_neighbour_with_it(flash, whole, monkeypatch):
    def failing(reply, *given, add_chunk=Reply._add_chunk):
        if reply.prompt_tokens == 1 and len(reply.ids) > 4:
            raise st.StrataError("broken")
        add_chunk(reply, *given)

    monkeypatch.setattr(Reply, "_add_chunk", failing)
    with loaded(flash, draft="mtp") as llm:
        next(broken := llm.stream([7], seed=1))
        assert llm.generate(PROMPT, max_tokens=20, **SAMPLING).tokens == ids_of(whole)
        with pytest.raises(st.StrataError, match="broken"):
            list(broken)


def test_a_slow_reader_does_not_count_in_the_speed(flash, whole, monkeypatch):
    """The reader's pauses are a jump of the clock."""
    pauses, clock = [], time.perf_counter
    with loaded(flash, draft=None) as llm:
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 100 * len(pauses))
        for chunk in llm.stream(PROMPT, max_tokens=8, **SAMPLING):
            st.device.synchronize(llm.engine.device)
            pauses.append(chunk)
    assert pauses[-1].stats.decode_tok_s > 1 and np.array_equal(ids_of(pauses), ids_of(whole[:8]))


@pytest.mark.parametrize(("seconds", "prefetched"), [(1e9, 0), (0, 3)])
def test_hashed_rows_are_prefetched_only_after_a_slow_read(seconds, prefetched, flash, monkeypatch):
    calls = []
    monkeypatch.setattr(inputs, "_SLOW_ROW_SECONDS", seconds)
    with loaded(flash, draft=None) as llm:
        monkeypatch.setattr(MappedTensor, "prefetch", lambda tensor, rows: calls.append(rows))
        llm.generate(PROMPT, max_tokens=5)
    assert prefetched <= len(calls) <= prefetched + bool(prefetched)  # a graph's trial may have been the first
