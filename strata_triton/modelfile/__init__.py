"""GGUF files: finding, reading and writing them."""

from .shards import ModelFile, open_model

__all__ = ["ModelFile", "open_model"]
