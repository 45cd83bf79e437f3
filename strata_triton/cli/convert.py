"""`strata-triton convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..support.files import user_path


def convert(
    model: Annotated[str, typer.Argument(help="A granitemoe or qwen3_moe checkpoint: a folder, or hf:owner/repo.")],
    out: Annotated[Path, typer.Argument(help="The GGUF file to write.")],
    experts: Annotated[str, typer.Option("--type", help="The experts' type: iq4_xs, iq4_nl, q8_0 or f16.")] = "iq4_xs",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Convert a Hugging Face checkpoint to a GGUF file."""
    from ..modelfile import convert as conversion

    conversion.convert(model, user_path(out), experts, overwrite=force)
    print(out)
