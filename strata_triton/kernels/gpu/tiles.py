"""Launch configurations. They depend on shapes and the device family, never on where weights live.

CUDA's fast ones are at or near the best of a sweep over Qwen3-30B-A3B's shapes on an H100. The others are untimed.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


class MatvecTile(NamedTuple):
    rows: int  # per program, a multiple of 8
    groups: int  # per step; eight threads share a group
    warps: int


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    groups: int  # per step
    warps: int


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


def matvec_tile(device: torch.device, rows: int, groups: int, routed: bool) -> MatvecTile:
    if interpreted(device):
        return MatvecTile(256, min(power_of_two(groups), 32), 4)
    if routed:
        step = 16 if groups % 16 == 0 else 8 if groups % 8 == 0 else 4
    else:  # few rows need more threads on each to fill the card
        step = min(max(power_of_two(groups), 4), 64 if rows <= 2048 else 16)
    return MatvecTile(32 if rows > 32768 else 8, step, step // 4)


def gemm_tile(device: torch.device, tokens_per_matrix: float, routed: bool, exact: bool) -> GemmTile:
    if interpreted(device):
        return GemmTile(32, 256, 4, 4)
    if exact:  # float32 products use no matrix unit, and larger tiles would spill
        return GemmTile(32, 32, 1, 4)
    if device.type == "xpu":  # longer steps spill on Battlemage
        return GemmTile(16 if tokens_per_matrix <= 16 else 64, 128, 1, 16)
    if not routed:
        return GemmTile(64, 64, 4, 4)
    tokens = 32 if tokens_per_matrix <= 32 else 64 if tokens_per_matrix <= 128 else 128
    return GemmTile(tokens, 64, 4, 4)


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
