"""Workers for the tests. Most run on a thread, with real sockets and gloo, since a process takes seconds to start."""

import contextlib
import re
import secrets
import socket
import subprocess
import sys
import threading
import time

from strata_triton.modelfile import open_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.experts.peer import workers
from strata_triton.runtime.planner import cards
from strata_triton.runtime.planner.speeds import Speeds
from strata_triton.runtime.worker.server import WorkerServer
from strata_triton.support import waiting
from strata_triton.support.card_names import Address
from tests.support.internals import experts_of


class WorkerThread:
    """It has the methods of a `WorkerProcess`."""

    def __init__(self, file, options, key="", is_local=False, port=0):
        self.key, self.server = key, WorkerServer(file, options, key, is_local)
        self._listener = socket.create_server(("127.0.0.1", port))
        self._address = Address(*self._listener.getsockname())
        self._thread = threading.Thread(target=self.server.serve, args=[self._listener], daemon=True)
        self._thread.start()

    def address(self):
        return self._address

    def end(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()


def use_threads(monkeypatch):
    """A GPU's workers stay processes. The CPU is not timed."""
    start_process, measure = workers.WorkerProcess, Speeds.of

    def start(model, device, options):
        if device.type != "cpu":
            return start_process(model, device, options)
        monkeypatch.setattr(waiting, "_SPINNING", 0)  # two threads that spin would fight for the GIL
        inherited = LoadOptions(device="cpu", prompt_path=options.prompt_path, gate_up_max=options.gate_up_max)
        return WorkerThread(open_model(model), inherited, secrets.token_hex(), is_local=True)

    def speeds(machine):
        return measure(machine) if machine.on_gpu else Speeds(40e9, 40e9, 1e11, 2)

    monkeypatch.setattr(workers, "WorkerProcess", start)
    monkeypatch.setattr(Speeds, "of", speeds)


@contextlib.contextmanager
def serving_worker(model, key="", port=0, **options):
    """Yield the address of what `strata-triton worker` would serve."""
    worker = WorkerThread(open_model(model), LoadOptions(**{"device": "cpu"} | options), key, port=port)
    try:
        yield str(worker.address())
    finally:
        worker.end()


@contextlib.contextmanager
def worker_command(model, *flags, prefix=(), **popen):
    """Run the command itself, after any `prefix`. Yield its process, which has the `address` that it has printed."""
    command = [*prefix, sys.executable, "-m", "strata_triton", "worker", model, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            lines = []
            while not (found := re.fullmatch(r"listening on (\S+)\n", line := process.stderr.readline())):
                lines.append(line)
                assert line, "".join(lines)
            process.address = found[1]
            yield process
        finally:
            process.kill()


def use_every_peer(monkeypatch):
    """The tests' models are too small to gain from one, so a plan would leave it out."""
    monkeypatch.setattr(cards, "stands_in", lambda name, main: True)


def clients_of(llm):
    return experts_of(llm).peers.clients


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
