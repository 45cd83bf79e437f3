"""GGUF headers with any values at all, which no writer's checks would let through."""

import itertools
import os
import struct
from dataclasses import dataclass

import numpy as np

from perf import synth_model

_ITEM_TYPES = {"uint8": 0, "int32": 5, "float32": 6, "bool": 7, "uint64": 10}


def text(value):
    return struct.pack("<Q", len(raw := value.encode())) + raw


def _typed(value):
    """Its type's number, and its bytes."""
    if isinstance(value, np.ndarray):
        return 9, struct.pack("<IQ", _ITEM_TYPES[value.dtype.name], len(value)) + value.tobytes()
    if isinstance(value, list):
        items = list(map(_typed, value))
        return 9, struct.pack("<IQ", items[0][0] if items else 8, len(items)) + b"".join(raw for _, raw in items)
    if isinstance(value, str):
        return 8, text(value)
    if type(value) is int:
        return (11, struct.pack("<q", max(value, -(2**63)))) if value < 0 else (10, struct.pack("<Q", value % 2**64))
    return (7, struct.pack("?", value)) if type(value) is bool else (12, struct.pack("<d", value))


@dataclass
class RawHeader:
    keys: dict
    tensors: dict  # name -> [ggml type, offset, *shape in torch order]
    data_bytes: int

    @classmethod
    def of(cls, name):
        """A small form of a benchmark model. The hybrids have an MTP block."""
        small = {"width": 256, "vocab": 270, "first_special": 260, "attention": (2, 1, 64), "moe": (4, 2, 64)}
        spec = synth_model.MODELS[name]._replace(**small, dense=("Q8_0",))
        spec = spec._replace(down={"IQ4_NL": spec.layers}, gdn_heads=spec.gdn_heads and 16)
        layers, mtp = (4, True) if spec.gdn_heads else (2, False)
        keys, tensors = synth_model.metadata(spec, layers, mtp), synth_model.tensors(spec, layers, mtp)
        if spec.arch == "qwen4exp":  # 8 heads of 32 fill the width
            ngrams = {"heads_per_ngram": 4, "head_vocab_sizes": np.uint64([9] * 8), "head_offsets": np.uint64([0] * 8)}
            keys |= {f"qwen4exp.ple.{key}": value for key, value in ngrams.items()}
            keys["qwen4exp.embedding_length_per_layer_input"] = 32
            tensors = [
                tensor._replace(shape=(9, 32)) if tensor.name.startswith("per_layer") else tensor for tensor in tensors
            ]
        *offsets, size = itertools.accumulate((synth_model.padded(tensor.size) for tensor in tensors), initial=0)
        described = {
            tensor.name: [synth_model.FORMATS[tensor.kind].ggml_type, offset, *tensor.shape]
            for tensor, offset in zip(tensors, offsets, strict=True)
        }
        return cls(keys, described, size)

    def encode(self):
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.tensors), len(self.keys))]
        for key, value in self.keys.items():
            kind, raw = _typed(value)
            parts += [text(key), struct.pack("<I", kind), raw]
        for name, (kind, offset, *shape) in self.tensors.items():
            sizes = (size % 2**64 for size in reversed(shape))
            parts += [text(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *sizes, kind % 2**32, offset % 2**64)]
        return b"".join(parts)

    def write(self, path, encoded=None):
        """The weights are a hole, so they are zeros."""
        path.unlink(missing_ok=True)  # the old file may still be mapped
        os.truncate(path, synth_model.padded(path.write_bytes(encoded or self.encode())) + self.data_bytes)
        return path
