"""The header of a GGUF file."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from .spec import FORMATS, Tensor

ALIGNMENT = 32


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def header(keys: dict[str, Any], items: list[Tensor], offsets: list[int]) -> bytes:
    def text(s: str) -> bytes:
        return struct.pack("<Q", len(raw := s.encode())) + raw

    def value(v: Any) -> bytes:
        if isinstance(v, np.ndarray):
            return struct.pack("<IIQ", 9, {"int32": 5, "bool": 7, "uint64": 10}[v.dtype.name], len(v)) + v.tobytes()
        if isinstance(v, list):
            return struct.pack("<IIQ", 9, 8, len(v)) + b"".join(map(text, v))
        if isinstance(v, str):
            return struct.pack("<I", 8) + text(v)
        code, layout = {int: (4, "<II"), float: (6, "<If"), bool: (7, "<I?")}[type(v)]
        return struct.pack(layout, code, v)

    raw = struct.pack("<4sIQQ", b"GGUF", 3, len(items), len(keys)) + b"".join(
        text(k) + value(v) for k, v in keys.items()
    )
    raw += b"".join(
        text(t.name) + struct.pack(f"<I{len(t.shape)}QIQ", len(t.shape), *t.shape[::-1], FORMATS[t.kind].ggml_type, at)
        for t, at in zip(items, offsets, strict=True)
    )
    return raw.ljust(padded(len(raw)), b"\0")
