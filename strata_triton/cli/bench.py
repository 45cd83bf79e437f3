"""`strata-triton bench`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..options import LEAST_PARALLEL, MOST_PARALLEL, LoadOptions
from ..support.errors import ArgumentError
from .arguments import Json, ModelName, with_loading_flags
from .loading import loaded

_DECODE_PROMPT = 512
_SPARE_CONTEXT = 256  # as the peer has


@with_loading_flags
def bench(
    model: ModelName,
    ids: Annotated[Path | None, typer.Option(help="A .npy file of token ids. By default, random ones.")] = None,
    prompt: Annotated[str, typer.Option(help="Prompt lengths, separated by commas.")] = "512,4096",
    decode: Annotated[int, typer.Option(min=0, help="Timed tokens of each text.")] = 256,
    settle: Annotated[int, typer.Option(min=0, help="Tokens before them, which are timed apart.")] = 128,
    sequences: Annotated[int, typer.Option(min=1, max=MOST_PARALLEL, help="Texts that decode at once.")] = 1,
    draft_acceptance: Annotated[
        float | None, typer.Option(help="Replace the MTP head's drafts, so that each is accepted with this chance.")
    ] = None,
    as_json: Json = False,
    **loading: Any,
) -> None:
    """Measure prompt and decode speed."""
    options, lengths = LoadOptions(**loading), _lengths(prompt)
    context, parallel = options.context, options.parallel or (sequences if sequences > LEAST_PARALLEL else None)
    needed = max(*lengths, _DECODE_PROMPT + settle + decode)
    if context is not None and context < needed:
        raise ArgumentError(f"this benchmark needs a context of {needed}, not {context}; leave out --context")
    if draft_acceptance is not None and not 0 <= draft_acceptance <= 1:
        raise ArgumentError(f"--draft-acceptance must be a number from 0 to 1, not {draft_acceptance}")
    given = None if ids is None else _read_ids(ids, needed)
    options = replace(options, context=context or needed + _SPARE_CONTEXT, parallel=parallel)
    with loaded(model, options, learns=False) as llm:
        import numpy as np

        from ..text.tokenizer import check_ids
        from ..tools.benchmark import benchmark, text_needed

        vocabulary = llm.vocabulary
        wanted = text_needed(lengths, sequences * (_DECODE_PROMPT + settle + decode))
        if given is None:
            given = np.random.default_rng(0).integers(vocabulary, size=wanted)
        fed = check_ids(given[:wanted], vocabulary)
        result = {"model": Path(model).name} | benchmark(
            llm, fed, lengths, _DECODE_PROMPT, settle, decode, sequences, draft_acceptance
        )
    print(json.dumps(result) if as_json else _table(result))


def _lengths(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 and int(part) > 0 for part in parts):
        raise ArgumentError(f"--prompt must be positive lengths such as 512,4096, not {text!r}")
    return list(dict.fromkeys(map(int, parts)))


def _read_ids(path: Path, needed: int) -> Any:
    import numpy as np

    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {path}: {error}; save the token ids with numpy.save") from error
    if ids.ndim != 1 or len(ids) < needed:
        raise ArgumentError(f"{path} has the shape {list(ids.shape)}; this benchmark needs a list of {needed} ids")
    return ids


def _table(result: dict[str, Any]) -> str:
    rows = {"device": result["device"]}
    rows |= {f"prompt {length}": f"{speed:.1f} tokens/s" for length, speed in result["prompt_tok_s"].items()}
    if result["settle_tok_s"] is not None:
        rows["first steps"] = f"{result['settle_tok_s']:.1f} tokens/s"
    if result["decode_tok_s"] is not None:
        rows["decode"] = f"{result['decode_tok_s']:.1f} tokens/s"
        if result["sequences"] > 1:
            rows["decode"] += f" in all {result['sequences']} sequences"
        if result["drafted"]:
            rows["drafts"] = f"{result['accepted']} of {result['drafted']} accepted"
        if result["decode_hits"] is not None:
            rows["expert hits"] = f"{result['decode_hits']:.1%}"
    if (chance := result["draft_acceptance"]) is not None:
        for name in rows.keys() & {"first steps", "decode"}:
            rows[name] += f", with drafts replaced so that {chance:.0%} are accepted"
    if rates := [f"{rate:.2f} GB/s ({part})" for part, rate in result["file_gb_s"].items() if rate]:
        rows["from the file"] = ", ".join(rates)
    if result["vram_mib"] is not None:
        rows["VRAM"] = f"{result['vram_mib']} MiB"
    return "\n".join(f"{name:14}{value}" for name, value in rows.items())
