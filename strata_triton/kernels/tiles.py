"""Launch configurations. They depend on shapes and the device family, never on where weights live.

The experts' come from `tuning`. Of those here, CUDA's fast ones are at or near the best of a sweep over
Qwen3-30B-A3B's shapes on an H100. The others are untimed.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton

from .. import device as devices


class Tile(NamedTuple):
    """What one program of a product computes, and with what."""

    tokens: int  # a power of two, which the fused GEMM lets grow by half; 1 for the mat-vec
    rows: int
    groups: int  # per step along a row
    warps: int
    stages: int = 1
    registers: int = 0  # per thread; 0 leaves it to the compiler

    def config(self, vendor: str) -> triton.Config:
        values: dict[str, Any] = {"TILE_TOKENS": self.tokens, "TILE_ROWS": self.rows, "STEP": self.groups}
        if vendor == "xpu" and self.registers:
            renamed = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)
            values["grf_mode"] = str(self.registers) if renamed else "large" if self.registers > 128 else "small"
        limit = self.registers if vendor == "cuda" and self.registers else None
        return triton.Config(values, num_warps=self.warps, num_stages=self.stages, maxnreg=limit)


@functools.cache
def launch_options(tile: Tile, vendor: str) -> dict[str, Any]:
    return dict(tile.config(vendor).all_kwargs())


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def ceil_div(size: int, block: int) -> int:
    """As `triton.cdiv`, whose wrapper costs microseconds in every launch."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest one that holds `size`."""
    return 1 << (size - 1).bit_length()


def interpreted(device: torch.device) -> bool:
    """The interpreter pays per operation and not per element, so it gets large tiles."""
    return device.type == "cpu"


def matvec_tile(device: torch.device, rows: int, groups: int) -> Tile:
    """For a dense layer. Few rows need more threads on each to fill the card."""
    if interpreted(device):
        return Tile(1, 256, min(power_of_two(groups), 32), 4)
    step = min(max(power_of_two(groups), 4), 64 if rows <= 2048 else 16)
    return Tile(1, 32 if rows > 32768 else 8, step, step // 4)


def gemm_tile(device: torch.device, exact: bool, outputs: int = 0) -> Tile:
    """For a dense layer, and for every exact product. `outputs`, tokens times rows, may allow a larger one."""
    if interpreted(device):
        return Tile(32, 256, 4, 4)
    if exact:  # float32 products use no matrix unit, and larger tiles would spill
        return Tile(32, 32, 1, 4)
    if device.type == "xpu":  # longer steps spill on Battlemage
        return Tile(64, 128, 1, 16)
    if outputs >= 1 << 22 and devices.family(device) == "hopper":
        return Tile(128, 128, 4, 8, 3)
    return Tile(64, 64, 4, 4, 3)


@functools.cache
def fragment_run(device: torch.device) -> int:
    """How many neighbouring weights the matrix unit takes from one thread, as Triton lays them out.

    Any value gives right results; a wrong one costs shuffles between threads.
    """
    return 4 if devices.family(device) == "cuda" else 2


def attention_tile(device: torch.device, head_size: int, exact: bool) -> AttentionTile:
    if interpreted(device):
        return AttentionTile(64, 64, 4, 1)
    if exact:
        return AttentionTile(16, 32, 4, 1)
    if device.type == "xpu" or head_size > 128:
        return AttentionTile(64, 32, 8, 2)
    return AttentionTile(64, 64, 4, 2)  # a third stage would pass a consumer card's 99 KB of shared memory


def attention_splits(device: torch.device) -> int:
    """Programs that share one token's keys in a decode window."""
    return 2 if interpreted(device) else 32


def rows_per_program(device: torch.device) -> int:
    """For kernels that treat each token by itself."""
    return 32 if interpreted(device) else 1
