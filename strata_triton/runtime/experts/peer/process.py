"""Start and end the worker of one of this machine's cards."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import torch

from .... import device as devices
from ....options import LoadOptions
from ....support import host, settings
from ....support.card_names import WORKER_KEY, Address
from .channel import ChannelError

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from strata_triton.runtime.worker.local import main; main(sys.argv[1])"
)


class WorkerProcess:
    """It sees only its card, listens on loopback, and has a key that is made for it."""

    def __init__(self, model: Path, device: torch.device, options: LoadOptions) -> None:
        self.key = secrets.token_hex(16)
        environment = devices.seeing_only(device, os.environ) | {WORKER_KEY: self.key}
        environment["TRITON_INTERPRET"] = str(int(settings.current().interpret))  # as it was when this process read it
        environment.setdefault("OMP_WAIT_POLICY", "passive")  # its idle threads would spin on the model's cores
        inherited = {name: getattr(options, name) for name in ("prompt_path", "gate_up_max", "threads")}
        job = {"parent": os.getpid(), "model": str(model), "card": devices.identity(device)}
        job |= {"options": inherited | {"device": device.type}}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(job), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,  # out of reach of Ctrl-C, which only stops a reply
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise ChannelError(f"cannot be started ({error.strerror})") from error
        self.pid = self._process.pid

    def address(self) -> Address:
        """Wait for the port, which the worker opens before it imports anything heavy."""
        assert self._process.stdout
        with self._process.stdout as output:
            ports = [line.split()[1] for line in output if line.startswith(b"port ")]
        if not ports:
            raise ChannelError("has ended at its start")
        return Address("127.0.0.1", int(ports[0]))

    def end(self) -> None:
        """Kill it, and any process that compiles for it. It has nothing to save, and may be stuck."""
        if self._process.poll() is None:
            host.kill_children(self.pid)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold it
            self._process.wait(10)
