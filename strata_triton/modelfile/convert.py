"""Convert a Hugging Face checkpoint to a GGUF."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ..support.errors import ArgumentError, ModelFileError
from ..support.files import remove_partial_files, replacing, user_path
from ..support.ggml_types import BY_NAME, GgmlType
from ..support.progress import progress
from . import hub, iq4
from .checkpoint import Checkpoint
from .translate import Description, Source, describe, sources
from .vocabulary import tokenizer_keys

_log = logging.getLogger(__name__)

# The experts' type comes first, then its stand-ins for rows that are not whole blocks.
_CHOICES = ["IQ4_XS", "IQ4_NL", "Q8_0", "F16"]
_PIECE_WEIGHTS = 1 << 24


def convert(source: str, out: Path, experts: str, overwrite: bool = False) -> None:
    """Write `out` whole or not at all. Other matrices become Q8_0 (F16 beside F16 experts), and the rest F32."""
    experts = experts.upper()
    if experts not in _CHOICES:
        raise ArgumentError(f"the type must be one of {', '.join(_CHOICES)}, not {experts!r}")
    try:
        _check_target(out, overwrite)
        folder = _checkpoint_folder(source)
        model, checkpoint = describe(folder), Checkpoint(folder)
        planned = [(tensor, _type_of(tensor, experts)) for tensor in sources(model, checkpoint)]
        if substitutes := {kind.name for tensor, kind in planned if len(tensor.shape) == 3} - {experts}:
            _log.warning("some experts' rows are not whole %s blocks, so they are %s", experts, ", ".join(substitutes))
        keys = _keys(model, folder, source, experts)
        out.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(out.parent)  # their space counts as free
        size, free = sum(kind.size_of(tensor.shape) for tensor, kind in planned), shutil.disk_usage(out.parent).free
        if size > free:
            raise ModelFileError(f"{out} needs {size / 1e9:.1f} GB but {free / 1e9:.1f} GB are free; use another disk")
        with replacing(out) as partial:
            _write(partial, model.architecture, keys, planned, checkpoint)
            _check_target(out, overwrite)  # another process may have made it meanwhile
    except OSError as error:
        raise ModelFileError(f"cannot convert {source} to {out}: {error}") from error


def _check_target(out: Path, overwrite: bool) -> None:
    if out.exists() and not (overwrite and out.is_file()):
        raise ArgumentError(f"{out} already exists; name a new file, or replace a file with --force")


def _checkpoint_folder(source: str) -> Path:
    if hub.is_hub_name(source):
        describe(hub.download_checkpoint(source, ("config.json",)))  # refuse before the large download
        return hub.download_checkpoint(source, (".json", ".jinja", ".safetensors"))
    if not (folder := user_path(source)).is_dir():
        raise ModelFileError(f"{source} is not a folder; name a Hugging Face checkpoint's folder, or hf:owner/repo")
    return folder


def _type_of(tensor: Source, experts: str) -> GgmlType:
    if len(tensor.shape) == 1 or "ffn_gate_inp" in tensor.name:
        return BY_NAME["F32"]
    wanted = experts if len(tensor.shape) == 3 or experts == "F16" else "Q8_0"
    kinds = (BY_NAME[name] for name in _CHOICES[_CHOICES.index(wanted) :])
    return next(kind for kind in kinds if tensor.shape[-1] % kind.block_weights == 0)


def _keys(model: Description, folder: Path, source: str, experts: str) -> dict[str, Any]:
    general = {
        "general.name": Path(source).resolve().name,
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{experts}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    prefixed = {f"{model.architecture}.{key}": value for key, value in model.keys.items()}
    return general | prefixed | tokenizer_keys(folder, model.keys["vocab_size"])


def _write(
    path: Path, architecture: str, keys: dict[str, Any], planned: list[tuple[Source, GgmlType]], checkpoint: Checkpoint
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    try:
        for key, value in keys.items():
            if value != []:  # the format has no empty arrays
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for tensor, stored in planned:
            number = gguf.GGMLQuantizationType(stored.number)
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), stored.size_of(tensor.shape), number
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Converting", sum(stored.size_of(tensor.shape) for tensor, stored in planned)) as advance:
            for tensor, stored in planned:
                data = np.concatenate([_encode(checkpoint, tensor, part, stored) for part in tensor.parts])
                writer.write_tensor_data(data)
                advance(data.size)
    finally:
        writer.close()


def _encode(checkpoint: Checkpoint, tensor: Source, part: str, kind: GgmlType) -> NDArray[np.uint8]:
    rows = tensor.rearrange(checkpoint.read(part)).reshape(-1, tensor.shape[-1])
    encoded = []
    for piece in rows.split(max(_PIECE_WEIGHTS // rows.shape[1], 1)):
        weights = piece.float().numpy()
        if not np.abs(weights).max() <= np.finfo(np.float32 if kind.name == "F32" else np.float16).max:
            raise ModelFileError(f"{checkpoint.folder}: {part} holds NaN or values too large for {kind.name}")
        if kind.name.startswith("IQ4"):
            encoded.append(iq4.quantize(weights, kind.name))
        else:
            encoded.append(gguf.quantize(weights, gguf.GGMLQuantizationType(kind.number)).reshape(-1).view(np.uint8))
    return np.concatenate(encoded)
