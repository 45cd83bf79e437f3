"""`strata-triton perplexity`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from ..options import LoadOptions
from ..support.errors import ArgumentError
from .arguments import ModelName, with_loading_flags
from .loading import loaded
from .texts import read_text

_WINDOW = 8192  # tokens, unless --context is given; figures for different lengths cannot be compared


@with_loading_flags
def perplexity(
    model: ModelName,
    file: Annotated[str, typer.Argument(help="A text file, or - for standard input.")],
    **loading: Any,
) -> None:
    """Measure how well the model predicts a text, in windows of the context's length."""
    text = read_text(file)
    with loaded(model, LoadOptions(**loading)) as llm:
        from ..tools import benchmark

        ids = llm.tokenizer.with_bos(llm.tokenizer.encode(text))
        if len(ids) < 2:
            raise ArgumentError(f"{file} has {len(ids)} tokens; perplexity needs a text of at least 2")
        window = llm.context if loading["context"] else min(llm.context, _WINDOW)
        print(f"perplexity {benchmark.perplexity(llm.engine, ids, window):.4f} over {len(ids) - 1} tokens")
