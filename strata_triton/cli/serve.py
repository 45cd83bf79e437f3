"""`strata-triton serve`."""

from __future__ import annotations

import contextlib
import functools
import logging
import signal
from typing import Annotated, Any

import typer

from ..options import LoadOptions, Sampling
from ..server.options import ServerOptions
from ..support.errors import ArgumentError
from ..support.lossy_log import lossy_stderr
from ..support.signals import handling, hangup_as_termination
from .arguments import ModelName, with_loading_flags, with_sampling_flags
from .loading import loaded

_log = logging.getLogger(__name__)
_access = functools.partial(typer.Option, rich_help_panel="Access")


@with_loading_flags
@with_sampling_flags
def serve(
    model: ModelName,
    sampling: Sampling,
    host: Annotated[str, typer.Option(help="The address to bind.")] = ServerOptions.host,
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = ServerOptions.port,
    api_key: Annotated[str | None, typer.Option(envvar="STRATA_API_KEY", help="What clients must send.")] = None,
    alias: Annotated[
        str | None, typer.Option("--alias", "-a", help="The model's name for clients.  [default: the file's]")
    ] = None,
    max_queue: Annotated[int, _access(help="Most requests that may wait.")] = ServerOptions.max_queue,
    allow_origin: Annotated[list[str] | None, _access(help="A web origin, or *. May be repeated.")] = None,
    allow_host: Annotated[list[str] | None, _access(help="A name for this server, or *. May be repeated.")] = None,
    **loading: Any,
) -> None:
    """Serve the model to browsers, and OpenAI and Anthropic clients. The sampling flags are the requests' defaults."""
    options = ServerOptions(host, port, api_key, max_queue, allow_origin or (), allow_host or (), alias)
    load_options = LoadOptions(**loading)
    from ..server import listening

    try:
        from ..server.running import Server
    except ModuleNotFoundError as error:
        raise ArgumentError(f"serve needs {error.name}; install it with pip install 'strata-triton[server]'") from None
    with (
        lossy_stderr(logging.getLogger("strata_triton")),
        hangup_as_termination(),
        listening.bind(host, port) as listener,
    ):
        if api_key is None and not listening.is_local(listener):
            _log.warning(
                "warning: anyone who can reach %s may use the model; set --api-key", listening.url_of(listener)
            )
        with (
            loaded(model, load_options, sampling) as llm,
            contextlib.suppress(KeyboardInterrupt),
            # Uvicorn raises the signal again when it is done. The model must still be closed, to save its profile.
            handling(signal.SIGTERM, signal.default_int_handler),
        ):
            Server(llm, sampling, options, listener).serve_until_stopped()
