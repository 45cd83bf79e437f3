"""`strata-triton perplexity`."""

from __future__ import annotations

from typing import Annotated

import typer

from ..api import Model
from ..errors import ArgumentError
from ..runtime.options import LoadOptions
from .arguments import (
    Context,
    Device,
    GateUpMax,
    ModelName,
    Precision,
    Prefill,
    PrefillTiming,
    PromptPath,
    Threads,
    read_text,
)


def perplexity(
    model: ModelName,
    file: Annotated[str, typer.Argument(help="A text file, or - for standard input.")],
    device: Device = "auto",
    context: Context = None,
    prefill: Prefill = None,
    threads: Threads = None,
    precision: Precision = "fast",
    prompt_path: PromptPath = None,
    gate_up_max: GateUpMax = None,
    prefill_timing: PrefillTiming = None,
) -> None:
    """Measure how well the model predicts a text, in windows of the context's length."""
    text = read_text(file)
    options = LoadOptions(device, context, prefill, threads, precision, prompt_path, gate_up_max, prefill_timing)
    with Model(model, options) as llm:
        from ..runtime import measure

        ids = llm.tokenizer.with_bos(llm.tokenizer.encode(text))
        if len(ids) < 2:
            raise ArgumentError(f"{file} has {len(ids)} tokens; perplexity needs a text of at least 2")
        print(f"perplexity {measure.perplexity(llm._shared.engine, ids):.4f} over {len(ids) - 1} tokens")
