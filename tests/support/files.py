"""Take GGUF files apart and write them again, through the `gguf` package alone."""

import itertools
import os
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np

from perf import synth_model
from strata_triton.modelfile import open_model


class Blocks(NamedTuple):
    """A quantized tensor."""

    ggml_type: int
    shape: tuple
    data: np.ndarray  # bytes


@dataclass
class Contents:
    keys: dict
    tensors: dict  # name -> array of F16 or F32; `write` also takes Blocks

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        return cls(keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})

    def write(self, path, alignment=None, per_shard=0):
        keys = dict(self.keys)
        writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), split_max_tensors=per_shard)
        if alignment:
            writer.data_alignment = alignment
            writer.add_uint32("general.alignment", alignment)
        for key, value in keys.items():
            is_wide = isinstance(value, list) and any(type(item) is int and item >= 2**31 for item in value)
            items = gguf.GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), items)
        for name, data in self.tensors.items():
            if isinstance(data, Blocks):  # as int8, so that `gguf` need not know the type
                writer.add_tensor(name, data.data.view(np.int8), data.shape, data.ggml_type)
            else:
                writer.add_tensor(name, data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def write_hollow(path, spec, layers, mtp=False):
    """A benchmark model's header before a hole, for work that reads no weight."""
    tensors = synth_model.tensors(spec, layers, mtp)
    *offsets, size = itertools.accumulate((synth_model.padded(tensor.size) for tensor in tensors), initial=0)
    header = synth_model.header(synth_model.metadata(spec, layers, mtp), tensors, offsets)
    os.truncate(path, path.write_bytes(header) + size)
    return open_model(path)
