"""`strata-triton chat`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from ..options import LoadOptions, Sampling
from ..support.errors import ArgumentError
from .arguments import ModelName, with_loading_flags, with_sampling_flags
from .loading import loaded


@with_loading_flags
@with_sampling_flags
def chat(
    model: ModelName,
    sampling: Sampling,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    **loading: Any,
) -> None:
    """Talk with the model in the terminal."""
    with loaded(model, LoadOptions(**loading), sampling) as llm:
        if not llm.template.present:
            raise ArgumentError(f"{model} has no chat template; use generate, which continues a text")
        from .conversation import Conversation

        Conversation(llm, sampling, system).run()
