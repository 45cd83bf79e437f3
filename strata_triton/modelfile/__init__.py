"""GGUF files: finding, reading and writing them."""

from .shards import MappedTensor, ModelFile, open_headers, open_model

__all__ = ["MappedTensor", "ModelFile", "open_headers", "open_model"]
