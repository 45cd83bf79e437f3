"""Read a Hugging Face checkpoint's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..support.errors import ModelFileError


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not path.is_file():
        if required:
            raise ModelFileError(f"{path} is missing; name a complete Hugging Face checkpoint or hf:owner/repo")
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON ({error}); download it again") from error
    if not isinstance(content, dict):
        raise ModelFileError(f"{path} does not hold a JSON object; download it again")
    return content


class Checkpoint:
    """The tensors of all the safetensors files, read one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = read_json(folder / "model.safetensors.index.json", required=False).get("weight_map", {})
        if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
            raise ModelFileError(f"{folder}: model.safetensors.index.json is damaged; download it again")
        paths = [folder / name for name in sorted(set(index.values()))] or sorted(folder.glob("*.safetensors"))
        if not paths:
            raise ModelFileError(f"{folder} has no .safetensors file; save the model in that format")
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelFileError(f"{path} is missing, truncated or damaged ({error}); download it again") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self:
            raise ModelFileError(f"{self.folder} lacks the tensor {name}; download the whole checkpoint")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ModelFileError(
                f"{self.folder}: {name} is {stored.get_shape()}, but config.json implies {list(shape)}"
            )
        if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise ModelFileError(f"{self.folder}: {name} is {stored.get_dtype()}; convert the unquantized checkpoint")

    def read(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._files[name].get_tensor(name)
        return tensor
