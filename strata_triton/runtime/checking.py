"""Whether a file will run, judged by its header alone, and so before any download."""

from __future__ import annotations

from ..modelfile import ModelFile
from ..models import read_model
from ..models.base import CausalLM
from ..text.tokenizer import Tokenizer


def read_checked(file: ModelFile) -> tuple[CausalLM, Tokenizer]:
    """Build the model, without its weights, and its tokenizer. Raise if either is not supported."""
    model, tokenizer = read_model(file), Tokenizer(file.metadata)
    if len(tokenizer) > (vocabulary := model.config.vocabulary):
        raise file.metadata.error(
            f"it has {len(tokenizer)} tokens but only {vocabulary} embeddings; convert the model again"
        )
    return model, tokenizer
