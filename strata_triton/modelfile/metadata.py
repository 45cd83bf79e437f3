"""Typed access to a model's metadata. A missing or senseless value is an error that names its key."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import ModelFileError
from ..support.quoting import one_line

# A file that is whole but unfit was written so, and a second download would bring the same bytes.
ANOTHER_CONVERSION = "use another conversion of this model"
_LEAST_FLOAT, _MOST_FLOAT = 1e-37, 1e38  # the kernels work in float32


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: dict[str, Any]

    def error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path}: {one_line(cause)}")

    def _get(self, key: str, default: Any, expected: str, fits: Callable[[Any], bool]) -> Any:
        if key not in self.values:
            if default is None:
                raise self.error(f"the key {key} is missing; {ANOTHER_CONVERSION}")
            return default
        if not fits(value := self.values[key]):
            raise self.error(f"{key} is {reprlib.repr(value)}, not {expected}; {ANOTHER_CONVERSION}")
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        return self._get(key, default, f"from {least} to {most}", lambda v: type(v) is int and least <= v <= most)

    def positive(self, key: str, default: float | None = None) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and _LEAST_FLOAT <= value <= _MOST_FLOAT

        return float(self._get(key, default, "positive and within float32's range", fits))

    def non_negative(self, key: str) -> float:
        """Return a number that may be 0, which a missing key is too."""
        is_zero = type(value := self.values.get(key, 0)) in (int, float) and value == 0
        return 0.0 if is_zero else self.positive(key)

    def largest(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        """Return an integer, or the largest of a list that has one for each layer."""
        if not isinstance(self.values.get(key), np.ndarray):
            return self.integer(key, default, least, most)
        largest = max(self.naturals(key, most=most), default=0)
        return Metadata(self.path, {key: largest}).integer(key, least=least, most=most)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "text", lambda v: isinstance(v, str))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        return self._get(key, default, "a list of text", lambda v: isinstance(v, list) and set(map(type, v)) <= {str})

    def naturals(
        self,
        key: str,
        count: int | None = None,
        least: int = 0,
        most: int = 2**64 - 1,
        default: list[int] | None = None,
    ) -> list[int]:
        """Return `count` integers, or any number of them. Flags count as 0 and 1."""

        def fits(value: Any) -> bool:
            listed = isinstance(value, np.ndarray) and value.dtype.kind in "biu" and count in (None, len(value))
            return listed and all(least <= item <= most for item in value.tolist())

        return list(map(int, self._get(key, default, f"{count or 'a list of'} integers from {least} to {most}", fits)))

    def per_layer(self, key: str, layers: int, most: int) -> list[int]:
        """One value may stand for all layers, and a list may go on for the MTP blocks. A missing key gives zeros."""
        if not isinstance(value := self.values.get(key), np.ndarray):
            return [self.integer(key, 0, 0, most)] * layers
        return self.naturals(key, max(len(value), layers), most=most)[:layers]

    def integers(self, key: str, count: int, default: int) -> list[int]:
        def fits(value: Any) -> bool:
            return isinstance(value, np.ndarray) and value.dtype.kind in "iu" and len(value) == count

        return self._get(key, np.full(count, default), f"{count} integers", fits).tolist()
