"""Real processes that need no time for imports, since they are forked from the test's own."""

import contextlib
import multiprocessing
import os
import signal

import pytest
import torch

PATIENCE = 120  # seconds; only a failing test waits so long


def forking():
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    return multiprocessing.get_context("fork")


@contextlib.contextmanager
def running(work, *arguments):
    """Yields the process, and kills it at the end if it still runs."""

    def start():
        torch.set_num_threads(1)  # the parent's pool is not forked with it
        work(*arguments)

    process = forking().Process(target=start)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(PATIENCE)
    return process.exitcode


def run_together(work, count=2):
    """`work(index, meet)` must succeed in each process. `meet()` waits for the others to call it too."""
    barrier = forking().Barrier(count, timeout=PATIENCE)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running(work, index, barrier.wait)) for index in range(count)]
        assert list(map(exit_code, processes)) == [0] * count


def kill_in(work, owner, name, number=None):
    """Run `work` in a process that gets a signal, by default SIGKILL, when it calls `owner.name`."""

    def doomed():
        setattr(owner, name, lambda *arguments: os.kill(os.getpid(), number or signal.SIGKILL))
        work()

    with running(doomed) as process:
        assert exit_code(process) == -(number or signal.SIGKILL)
