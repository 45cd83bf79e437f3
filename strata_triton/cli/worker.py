"""`strata-triton worker`."""

from __future__ import annotations

import contextlib
import logging
import signal
from typing import Annotated, Any

import typer

from ..api import open_worker
from ..options import LoadOptions
from ..server import listening
from ..support.card_names import Address, worker_key
from ..support.errors import ArgumentError
from ..support.lossy_log import lossy_stderr
from ..support.signals import handling, hangup_as_termination
from .arguments import ModelName, with_some_loading_flags

_log = logging.getLogger(__name__)

_FLAGS = "device", "vram", "ram", "vram_reserve_mib", "resident_headroom_gib", "threads", "prompt_path", "gate_up_max"


@with_some_loading_flags(*_FLAGS)
def worker(
    model: ModelName,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")],
    host: Annotated[
        str, typer.Option(help="The address to bind. Any but loopback needs STRATA_WORKER_KEY.")
    ] = "127.0.0.1",
    **loading: Any,
) -> None:
    """Compute some of the experts for a model in another process, which names this one in --peers."""
    options, key = LoadOptions(**loading), worker_key()
    with (
        lossy_stderr(logging.getLogger("strata_triton")),
        hangup_as_termination(),
        listening.bind(host, port) as listener,
    ):
        if not (key or listening.is_local(listener)):
            raise ArgumentError(
                f"other machines can reach {host}, so the worker needs a key; "
                "set STRATA_WORKER_KEY to the same long random text on both sides"
            )
        serve = open_worker(model, options, key)
        listening.listen(listener)
        with contextlib.suppress(KeyboardInterrupt), handling(signal.SIGTERM, signal.default_int_handler):
            _log.info("listening on %s", Address(*listener.getsockname()[:2]))
            serve(listener)
