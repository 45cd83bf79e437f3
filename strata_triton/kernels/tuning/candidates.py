"""Each device family's default tiles, and the ones that the tuner tries beside them."""

from __future__ import annotations

import torch

from ... import device as devices
from ...support.ggml_types import BY_NAME
from ..tiles import (
    FRAGMENT_TRITON,
    INTEL_WITHOUT_DPAS,
    NO_MATRIX_UNIT,
    Tile,
    ceil_div,
    fragment_tile,
    gemm_tile,
    intel_lane_rows,
    intel_matvec_tile,
    matvec_tile,
    power_of_two,
    triton_version,
)
from .problems import MATVEC, PROMPTS, Choice, Problem, Product

# Tile heights for each bucket of PROMPTS, the default first.
_CUDA_HEIGHTS = {
    "hopper": ((16,), (16, 32), (32, 16), (64, 32, 48), (96, 48, 64), (96, 64, 128), (96, 64, 128)),
    "cuda": ((16,), (16, 32), (32, 16), (48, 32, 64), (48, 64, 96), (64, 48, 96), (64, 48, 96)),  # 96 spills a little
}
_BATTLEMAGE_HEIGHTS = {  # gate and up have twice the sums, and in some types spill a little at 48
    "gate/up": ((16,), (16, 32), (32, 16), (32, 48), (32, 48), (32, 48), (32, 48)),
    "down": ((16,), (16, 32), (32, 16), (64, 32), (64, 128), (64, 128), (64, 128)),
}
_ROCM_HEIGHTS = ((16,), (16, 32), (32, 16), (32, 64), (64, 32), (64, 32), (64, 32))
_INTEL = ("alchemist", "battlemage")
_MOST_SUMS = 128  # per CUDA thread; more spill
_FEW_STEPS = 6  # of a type of four bits, whose cells a lane of the mat-vec holds at once


def default_path(family: str) -> str:
    return "onemkl" if family in ("alchemist", "turing") else "xmx"  # Triton does not use their matrix units


def tiles_for(family: str, problem: Problem, path: str) -> list[Tile]:
    """The default comes first. Hopper's follow what won on an H100, and the others' what does not spill."""
    if path == MATVEC:
        has_fragments = family in _CUDA_HEIGHTS and triton_version() >= FRAGMENT_TRITON
        return _fragment_tiles(problem.product) if has_fragments else _matvec_tiles(family, problem)
    if family == "interpreter":
        return [gemm_tile(torch.device("cpu"), exact=False)]
    if path == "onemkl":
        return [Tile(16, 128, 1, 16 if family in _INTEL else 4)]
    index = PROMPTS.index(problem.bucket)
    if family in _CUDA_HEIGHTS:
        return (_cuda_fused if path == "xmx" else _cuda_staged)(_CUDA_HEIGHTS[family][index], problem.product)
    if family == "rocm":
        return _rocm_tiles(_ROCM_HEIGHTS[index], problem.product)
    if family == "turing":
        return [NO_MATRIX_UNIT, NO_MATRIX_UNIT._replace(tokens=16)]
    if family == "alchemist":
        return [INTEL_WITHOUT_DPAS, INTEL_WITHOUT_DPAS._replace(rows=64)]
    heights = _BATTLEMAGE_HEIGHTS[problem.product.role][index]
    return (_battlemage_fused if path == "xmx" else _battlemage_staged)(heights, problem.product)


def exact_tile(device: torch.device, problem: Problem, path: str) -> Tile:
    """Choose the tile for float32 activations, which take twice the registers."""
    if path != MATVEC:
        return gemm_tile(device, exact=True)
    family = devices.family(device)
    tile = _matvec_tiles(family, problem)[0]
    if family in _INTEL and problem.product.gated:
        return intel_matvec_tile(tile.groups, min(_lane_rows(family, problem.product), intel_lane_rows(family) // 2))
    return tile


def _fragment_tiles(product: Product) -> list[Tile]:
    """Gate and up are short, so several warps share a row. Half of such a tile's rows are gate's, and half are up's.

    Down takes enough warps for a row to be a few steps, whose weights it then loads while gate and up still run.
    """
    groups = ceil_div(product.columns, 32)
    if product.gated:
        shapes = [(16, 16), (32, 16), (16, 8)]
    elif groups > 8 * _FEW_STEPS:
        shapes = [(16, 16), (32, 16), (32, 8), (64, 8)]
    elif groups > 4 * _FEW_STEPS or groups % 8 == 0:
        shapes = [(32, 8), (64, 8), (64, 4), (16, 16)]
    else:
        shapes = [(64, 4), (32, 4), (64, 8), (32, 8), (16, 8)]
    return [fragment_tile(8, *shape) for shape in shapes]


def _matvec_tiles(family: str, problem: Problem) -> list[Tile]:
    groups = ceil_div(problem.product.columns, 32)
    if family == "interpreter":
        return [matvec_tile(torch.device("cpu"), problem.product.rows, groups)]
    steps = [step for step in (16, 8) if groups % step == 0] or [4]
    if family in _INTEL:
        most = _lane_rows(family, problem.product)
        return [intel_matvec_tile(step, rows) for step in steps for rows in (4, 2, 1) if rows <= most]
    return [
        Tile(1, layers * warps * 32 // step, step, warps)
        for step in steps
        for layers, warps in [(1, 4), (2, 4), (1, 8), (2, 2)]
        if step <= 4 * warps
    ]


def _lane_rows(family: str, product: Product) -> int:
    """Count the rows that an Intel lane's registers hold. Gate and up leave room for fewer in some cases."""
    if product.gated and any(BY_NAME[name].is_float for name in product.types):
        return 1
    has_many_scales = product.gated and "Q2_K" in product.types  # one, and an offset, for every 16 weights
    rows = intel_lane_rows(family) // (2 if has_many_scales else 1)
    has_short_steps = product.gated and ceil_div(product.columns, 32) % 16 != 0
    return min(rows, 2) if has_short_steps else rows


def _cuda_fused(heights: tuple[int, ...], product: Product) -> list[Tile]:
    """Four groups a step let each thread decode the very fragment that the matrix unit wants from it."""
    gated = product.gated
    # Tiles of 96 lost to those of 64 on an H100 in these types, and Triton 3.9 spills 300 bytes or more in any.
    if heights[0] == 96 and (triton_version() >= (3, 9) or {"Q8_0", "Q5_1"} & set(product.types)):
        heights = (64, *(height for height in heights if height != 64))
    if any(BY_NAME[name].is_float for name in product.types):  # their cells alone would fill the registers
        return [Tile(height, 64, groups, 4, 2) for height in heights for groups in (2, 1, 4)]
    shapes = [(64, 4), (128, 8), (128, 4)] if gated else [(128, 4), (64, 4), (128, 8)]
    tiles = [
        Tile(height, rows, 4, warps, stages)
        for height in heights
        for rows, warps in shapes
        for stages in ((1, 3) if gated and height == 16 else (3, 1) if rows == shapes[0][0] else (3,))
        if (1 + gated) * height * rows <= _MOST_SUMS * 32 * warps
    ]
    return tiles + [Tile(16, 64, 4, 4, 3, 96)] * (16 in heights)  # a cap on registers lets more programs share a core


def _cuda_staged(heights: tuple[int, ...], product: Product) -> list[Tile]:
    height = power_of_two(heights[0])
    return [Tile(height, 64, 2, 4, 3), Tile(height, 128, 2, 8, 2 if product.gated else 3)]


def _rocm_tiles(heights: tuple[int, ...], product: Product) -> list[Tile]:
    """List the tiles of both GEMMs. RDNA 3 holds each operand of its matrix unit twice, so longer steps spill."""
    shapes = [(128, 1, 8), (64, 2, 8)]
    if any(BY_NAME[name].is_float for name in product.types):
        shapes = [(64, 1, 8)]
    return [Tile(height, *shape) for height in heights for shape in shapes]


def _battlemage_fused(heights: tuple[int, ...], product: Product) -> list[Tile]:
    """A cell a thread where that does not spill, as it does with longer steps or with half the registers."""
    if any(BY_NAME[name].is_float for name in product.types):
        return [Tile(height, 128, 2, 16, 1, 256) for height in (16, 32)]
    shapes = {64: [(256, 1, 16), (128, 2, 32)], 128: [(128, 2, 32)]}
    return [
        Tile(height, *shape, 1, 256) for height in heights for shape in shapes.get(height, [(128, 2, 16), (64, 2, 8)])
    ]


def _battlemage_staged(heights: tuple[int, ...], product: Product) -> list[Tile]:
    height = power_of_two(heights[0])
    return [Tile(height, 128, 1, 16, 2, 256), Tile(height, 128, 2, 32, 2, 256)]


def candidates(family: str, problem: Problem) -> list[Choice]:
    return [Choice(path, tile) for path in problem.bucket.paths for tile in tiles_for(family, problem, path)]
