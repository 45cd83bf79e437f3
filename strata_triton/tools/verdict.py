"""What a load would make of a file, from its header: whether it runs, and with which defaults."""

from __future__ import annotations

from typing import Any

from ..modelfile import ModelFile
from ..models.base import CausalLM
from ..runtime.checking import read_checked
from ..runtime.sampling_defaults import filters_of
from ..support.errors import ModelFileError
from ..text.formats import format_of


def verdict(file: ModelFile) -> dict[str, Any]:
    model, problem = None, None
    try:
        model, _ = read_checked(file)
    except ModelFileError as error:
        problem = str(error)
    template = file.metadata.values.get("tokenizer.chat_template")
    if not isinstance(template, str):
        template = None
    return {
        "runs": model is not None,
        "problem": problem,
        "sampling": vars(filters_of(file.metadata)),
        "sampling_is_the_files": any(key.startswith("general.sampling.") for key in file.metadata.values),
        "chat_template": template or None,
        "reply_format": type(format_of(template)).__name__ if template else None,
        "draft_head": _draft_head(model) if model else None,
    }


def _draft_head(model: CausalLM) -> str | None:
    if not model.file_has_draft_head:
        return None
    try:
        model.read_draft_head(model.file)
    except ModelFileError as error:
        return f"an MTP head that cannot be used: {error}"
    return "an MTP head"
