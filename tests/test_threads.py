"""Ctrl-C while threads start, or while a pool takes a task."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from strata_triton.runtime.experts.cpu.threads import WorkerThreads
from strata_triton.support.signals import deferred_interrupt
from strata_triton.support.threads import ThreadPool
from tests.support.command import run_python
from tests.support.processes import exit_code, running


def is_interrupted_at(point, work):
    """Send SIGINT at one of the points where Python looks for signals: as a function begins, or a C function ends."""
    points = itertools.count()

    def profile(frame, event, argument):
        # Python ignores errors in the callbacks of weak references.
        if event in ("call", "c_return") and "weakref" not in frame.f_code.co_filename and next(points) == point:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    try:
        sys.setprofile(profile)
        work()
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return True
    assert next(points) <= point, "the interrupt was lost"
    return False


def use_a_pool(point):
    with ThreadPool(2, "test") as pool:
        was_interrupted = is_interrupted_at(point, lambda: [pool.submit(int) for _ in range(3)])
        assert pool.submit(abs, -7).result() == 7
        assert threading.active_count() == 3
    return was_interrupted


def start_workers(point):
    workers = WorkerThreads.__new__(WorkerThreads)
    was_interrupted = is_interrupted_at(point, lambda: workers.__init__(int, 2))
    with contextlib.suppress(AttributeError):  # it had not begun
        workers.close()
    return was_interrupted


@pytest.mark.parametrize("attempt", [use_a_pool, start_workers])
def test_no_thread_outlives_its_owner_wherever_ctrl_c_lands(attempt):
    def try_every_point():
        gc.disable()  # a finalizer of an earlier test would swallow the interrupt
        for point in itertools.count():
            was_interrupted = attempt(point)
            assert threading.active_count() == 1, point
            if not was_interrupted:
                break
        assert point > 20

    with running(try_every_point) as process:  # a lost thread would keep this process from exiting
        assert exit_code(process) == 0


def test_a_programs_own_handler_gets_the_interrupt_after_the_block():
    events = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: events.append(number))
    try:
        with deferred_interrupt():
            signal.raise_signal(signal.SIGINT)
            events.append("end")
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert events == ["end", signal.SIGINT, signal.SIGINT]


def test_any_thread_may_start_a_pool():
    with ThreadPoolExecutor(1) as other, ThreadPool(1, "test") as pool:
        assert other.submit(pool.submit, abs, -7).result().result() == 7


FORKING = """
import multiprocessing, sys
import strata_triton as st

def attempt(work):
    try:
        work()
    except st.StrataError as error:
        print("spawn" in str(error), flush=True)
    llm.close()

with st.load(sys.argv[1], device="cpu") as llm:
    messages = [{"role": "user", "content": "a"}]
    next(stream := llm.stream(messages, max_tokens=3, seed=0))
    for work in (lambda: llm.generate(messages), lambda: list(stream), lambda: st.load(sys.argv[1])):
        (child := multiprocessing.get_context("fork").Process(target=attempt, args=[work], daemon=True)).start()
        child.join(60)
    print(len(list(stream)), len(llm.generate(messages, max_tokens=3, seed=0).tokens))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_child_gets_an_error_and_leaves_its_parents_model_alone(tiny):
    assert run_python("-c", FORKING, tiny.gguf).stdout.split() == ["True", "True", "True", "2", "3"]
