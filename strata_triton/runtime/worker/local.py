"""The program of a worker that a model has started for one of this machine's cards."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import threading
import time
from typing import Any

import psutil

from ...support import host
from ...support.card_names import worker_key
from ...support.errors import DeviceError, StrataError
from ...support.signals import deferred_interrupt

_LOOK_SECONDS = 0.25


def _end_with(parent: int) -> None:
    """End this process, and its own, once the parent has. A pipe would be kept open by the parent's forks."""
    with contextlib.suppress(psutil.Error):
        watched = psutil.Process(parent)
        while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_LOOK_SECONDS)
    host.kill_children(os.getpid())
    os._exit(0)


def serve(job: dict[str, Any], listener: socket.socket, key: str) -> None:
    from ... import device as devices
    from ...modelfile import open_model
    from ...options import LoadOptions
    from .server import WorkerServer

    server = WorkerServer(open_model(job["model"]), LoadOptions(**job["options"]), key, is_local=True)
    if devices.identity(server.device) != job["card"]:
        raise DeviceError(
            f"the driver numbers the cards in another way than torch, and has given it "
            f"{devices.describe(server.device)}; start strata-triton worker on the right one, and name its address"
        )
    server.serve(listener)


def main(job_text: str) -> None:
    job = json.loads(job_text)
    with deferred_interrupt():
        threading.Thread(target=_end_with, args=[job["parent"]], daemon=True).start()
    listener = socket.create_server(("127.0.0.1", 0))
    print("\nport", listener.getsockname()[1], flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())  # the parent reads to the pipe's end
    try:
        serve(job, listener, worker_key())
    except StrataError as error:
        sys.exit(f"error in a peer's worker: {error}")
