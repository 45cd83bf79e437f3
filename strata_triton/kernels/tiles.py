"""Launch configurations. They depend on shapes and the device family, never on where weights live.

The experts' come from `tuning`. Of those here, Hopper's are at or near the best of a sweep over Qwen3-30B-A3B's shapes
on an H100. The other families' are untimed: they follow the spills and the shared memory that compilers report.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import torch
import triton

from .. import device as devices
from ..support.ggml_types import GgmlType
from .formats.layouts import GROUP
from .matrices import DECODE_ROWS, STEP_ROWS
from .paths import STAGING_BYTES


class Tile(NamedTuple):
    """What one program of a matmul computes, and with what."""

    tokens: int  # a power of two, which the fused GEMM lets grow by half; 1 for a mat-vec without the matrix unit
    rows: int
    groups: int  # per step along a row
    warps: int
    stages: int = 1
    registers: int = 0  # per thread; 0 leaves it to the compiler

    @property
    def takes_fragments(self) -> bool:
        """Whether this tile of a decode step is one for the matrix unit."""
        return self.tokens > 1

    def config(self, device: torch.device) -> triton.Config:
        values: dict[str, Any] = {"TILE_TOKENS": self.tokens, "TILE_ROWS": self.rows, "STEP": self.groups}
        limit = self.registers if devices.is_nvidia(device) and self.registers else None
        if devices.is_intel(device):
            values |= _intel_registers(self.registers)
        return triton.Config(values, num_warps=self.warps, num_stages=self.stages, maxnreg=limit)


FRAGMENT_TRITON = 3, 6  # the first release whose layouts keep a lane's fragments in that lane
LANE_TOKENS = 4  # that share a decoded weight in a mat-vec without the matrix unit
HELD_REGISTERS = 72  # of a thread, for weights that it loads while the kernel before it runs
FEW_TOKENS, SOME_TOKENS = 32, 128  # up to these, a dense GEMM takes a lower tile, and more splits
MANY_TOKENS = 1024  # beyond these, it has no splits, and may stage its weights
LARGE_HEAD = 256  # a larger one, such as a latent, has tiles of its own
INTEL_WITHOUT_DPAS = Tile(16, 32, 1, 32, 1, 256)  # one sum a thread: each holds a whole step of both its operands
NO_MATRIX_UNIT = Tile(32, 32, 1, 4)  # elsewhere: for float32, and on Turing, whose unit Triton leaves idle


def triton_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))


def _intel_renamed_its_options() -> bool:
    return triton_version() >= (3, 6)


def _intel_registers(registers: int) -> dict[str, str]:
    if not registers:
        return {}
    return {"grf_mode": str(registers) if _intel_renamed_its_options() else "large" if registers > 128 else "small"}


def warp_lanes(device: torch.device) -> int:
    """On Intel a warp shares one register file, so 16 lanes get twice the registers that the default 32 would."""
    return 16 if devices.is_intel(device) else 32


@functools.cache
def warps_of(threads: int, device: torch.device) -> int:
    return threads // warp_lanes(device)


def compiler_options(device: torch.device, may_overlap: bool = False) -> dict[str, Any]:
    """What a kernel is compiled with, unless its launch says otherwise. `may_overlap` if it calls `await_inputs`."""
    # The sums rely on fused multiply-adds, which Triton 3.10 turns off by default.
    options: dict[str, Any] = {"enable_fp_fusion": True, "num_warps": warps_of(128, device)}
    if devices.is_intel(device):
        options["warp_size" if _intel_renamed_its_options() else "threads_per_warp"] = warp_lanes(device)
    if may_overlap:
        options["OVERLAP"] = devices.overlaps_kernels(device) and triton_version() >= (3, 6)
        options |= {"launch_pdl": True} if options["OVERLAP"] else {}
    return options


@functools.cache
def launch_options(tile: Tile, device: torch.device) -> dict[str, Any]:
    return dict(tile.config(device).all_kwargs())


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int = 0  # on Intel
    columns: int = 0  # of a head, in one dot; 0 takes them all
    results: int = 0  # columns of the result in one program, if they divide the head

    def owned(self, head_size: int) -> int:
        return self.results if self.results and head_size % self.results == 0 else head_size

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, **_intel_registers(self.registers)}


def ceil_div(size: int, block: int) -> int:
    """Do as `triton.cdiv`, whose wrapper costs microseconds in every launch."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """Return the smallest power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def interpreted(device: torch.device) -> bool:
    """The interpreter pays per operation and not per element, so it gets large tiles."""
    return devices.family(device) == "interpreter"


@functools.cache
def uses_fragments(device: torch.device) -> bool:
    """Return whether decode steps take the matrix unit, unless they are exact."""
    return devices.has_warp_products(device) and triton_version() >= FRAGMENT_TRITON


def routes_per_program(tile: Tile) -> int:
    return tile.tokens if tile.takes_fragments else LANE_TOKENS


@functools.cache
def matvec_options(tile: Tile, device: torch.device) -> dict[str, Any]:
    """A mat-vec's launch options, with the threads that it deals its cells to, and the rows that each loads at once."""
    if tile.takes_fragments:
        return launch_options(tile, device)
    threads, cells = warp_lanes(device) * tile.warps, tile.rows * tile.groups
    if devices.is_intel(device) and cells in (2 * threads, 4 * threads):
        lanes = {"LANES": threads, "LANE_ROWS": cells // threads}
    else:
        lanes = {"LANES": max(min(threads, cells), 8 * tile.groups), "LANE_ROWS": 1}
    return launch_options(tile, device) | lanes | {"TILE_TOKENS": LANE_TOKENS}


@functools.cache
def dense_options(tile: Tile, device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that builds `row_sums` in."""
    if tile.takes_fragments:
        return launch_options(tile, device) | {"LANES": 32 * tile.warps, "LANE_ROWS": 1, "HELD": HELD_REGISTERS}
    return matvec_options(tile, device) | {"HELD": 0}


def fragment_tile(tokens: int, rows: int, groups: int) -> Tile:
    """Make a tile for the matrix unit, on which a warp takes 16 rows and 4 groups."""
    return Tile(tokens, rows, groups, rows // 16 * groups // 4)


def intel_lane_rows(family: str) -> int:
    """Count the neighbouring rows that a lane of the mat-vec takes. Alchemist's registers are half as wide."""
    return 2 if family == "alchemist" else 4


def intel_matvec_tile(step: int, lane_rows: int, rows: int = 8) -> Tile:
    """A lane loads a word of each of its rows at once. A program has at least two warps.

    The lane holds their decoded weights while it goes through the tokens, which takes the 256 registers.
    """
    rows = max(rows, 2 * 16 * lane_rows // step)
    return Tile(1, rows, step, rows * step // (16 * lane_rows), 1, 256)


def matvec_tile(device: torch.device, rows: int, groups: int, has_float32: bool = False) -> Tile:
    """Choose a dense layer's tile for the mat-vec without a matrix unit. Few rows need more threads on each."""
    if interpreted(device):
        return Tile(1, 256, min(power_of_two(groups), 32), 4)
    if devices.is_intel(device):
        family = devices.family(device)
        longest = 16 if rows > 2048 or has_float32 or family == "alchemist" else 32
        step = min(max(power_of_two(groups), 4), longest)
        # In these, a partial last step would make four rows a lane spill.
        is_tight = groups > step and groups % step != 0 and (has_float32 or (step == 32 and groups < 64))
        return intel_matvec_tile(step, 2 if is_tight else intel_lane_rows(family))
    step = min(max(power_of_two(groups), 4), 16 if rows > 4096 else 32 if groups % 64 else 64)
    return Tile(1, 32 if rows > 32768 else 16 if rows > 8192 else 8, step, step // 4)


def decode_dense_tile(device: torch.device, rows: int, groups: int, exact: bool, has_float32: bool = False) -> Tile:
    """Choose a dense matrix's tile in a decode step. The shorter the matrix, the more warps share each row.

    A few rows of float32 beside a tall matrix would end long after it, unless they too get more warps.
    """
    if exact or not uses_fragments(device):
        return matvec_tile(device, rows, groups, has_float32)
    if rows > 32768:
        height, step = 32, 8
    elif groups > 64 and groups % 16:  # such as rows of 2,816 or 2,880, at any height
        height, step = 16, 32
    elif rows > 4096:
        height, step = 16, 32 if groups % 32 == 0 else 16 if has_float32 else 8
    else:
        height, step = 16, 32 if groups >= 128 else 64
    return fragment_tile(STEP_ROWS, height, min(step, max(power_of_two(groups), 4)))


@functools.cache
def stream_tiles(device: torch.device, count: int, width: int, rank: int, exact: bool) -> tuple[Tile, int, Tile]:
    """Choose a hyper-connection's decode tiles: down's, the programs that share its rows, and up's.

    Up takes at least a strip of each residual stream.
    """
    groups, strips = count * width // GROUP, power_of_two(count)
    down, up = (max(min(power_of_two(size), most), 4) for size, most in ((groups, 32), (ceil_div(rank, GROUP), 8)))
    splits = min(ceil_div(groups, 2 * down), 8)
    if uses_fragments(device) and not exact:
        return fragment_tile(STEP_ROWS, 16, down), splits, fragment_tile(STEP_ROWS, 16 * strips, up)
    if interpreted(device):
        return Tile(1, 64, down, 4), splits, Tile(1, 32 * strips, up, 4)
    if devices.is_intel(device):
        tile = intel_matvec_tile(max(16 // strips, 2), intel_lane_rows(devices.family(device)), 8 * strips)
        return matvec_tile(device, rank, groups), splits, tile
    return Tile(1, 8, down, down // 4), splits, Tile(1, 8 * strips, up, max(strips * up // 8, up // 4))


def gemm_tile(device: torch.device, exact: bool, outputs: int = 0) -> Tile:
    """Choose the tile of a dense layer or any exact matmul. `outputs`, tokens times rows, may allow a larger one."""
    if interpreted(device):
        return Tile(32, 256, 4, 4)
    if devices.is_intel(device):
        if exact or devices.family(device) == "alchemist":
            return INTEL_WITHOUT_DPAS
        return Tile(64, 256, 1, 16, 1, 256) if outputs >= 1 << 20 else Tile(32, 128, 2, 16, 1, 256)
    if exact or devices.family(device) == "turing":
        return NO_MATRIX_UNIT
    if devices.family(device) == "rocm":
        return Tile(64, 128, 1, 8)
    if outputs >= 1 << 22 and devices.family(device) == "hopper":
        return Tile(128, 128, 4, 8, 3)
    return Tile(64, 64, 4, 4, 3)


def has_room_for_codebook(device: torch.device, tile: Tile) -> bool:
    """Return whether the fused GEMM may add a codebook to its shared memory.

    Triton does not count it, and asks the driver for more than the usual 48 KB only if its own buffers exceed them.
    """
    activations = tile.stages * tile.tokens * tile.groups * GROUP * torch.float16.itemsize
    return devices.family(device) == "hopper" and activations > 48 << 10


def dense_splits(device: torch.device, tile: Tile, rows: int, groups: int, tokens: int) -> int:
    """Count the programs that share a row of the fused GEMM. Few long rows would leave most of a card idle."""
    is_small = (rows <= 1024 and tokens <= MANY_TOKENS) or (rows <= 4096 and tokens <= SOME_TOKENS)
    if not is_small or groups < 64 or devices.is_intel(device):
        return 1
    if tokens <= FEW_TOKENS and groups % (8 * tile.groups) == 0:
        return 8
    return 4 if groups % (4 * tile.groups) == 0 else 1


def staged_dense_tile(device: torch.device, rows: int, columns: int, tokens: int) -> Tile | None:
    """Return a tile if the matrix is better dequantized first. Only Hopper's matrix unit outruns the decoders."""
    if devices.family(device) != "hopper" or tokens <= MANY_TOKENS or 2 * rows * columns > STAGING_BYTES:
        return None
    return Tile(128, 256, 2, 8, 4) if rows > 4096 else Tile(128, 128, 2, 8, 5) if rows > 64 else Tile(64, 64, 4, 4, 3)


def gates_tile(device: torch.device, exact: bool) -> Tile | None:
    """Return the tile in which a prompt's hyper-connection computes and applies its gates, if it has a matrix unit."""
    family = devices.family(device)
    if exact or family in ("alchemist", "turing", "rocm"):
        return None
    if family == "interpreter":
        return Tile(32, 256, 4, 4)
    return Tile(32, 64, 1, 8, 1, 256) if family == "battlemage" else Tile(128, 64, 2, 4 if family == "hopper" else 8, 3)


def dense_tile(device: torch.device, kind: GgmlType, rows: int, columns: int, tokens: int, exact: bool) -> Tile:
    if tokens <= DECODE_ROWS:
        return decode_dense_tile(device, rows, ceil_div(columns, GROUP), exact, kind.name == "F32")
    if tokens <= FEW_TOKENS and not exact and devices.family(device) in ("hopper", "cuda"):
        return Tile(32, 64, 4, 4, 3)
    stays_small = kind.is_float and devices.is_intel(device)  # their cells take many registers
    return gemm_tile(device, exact, 0 if stays_small else tokens * rows)


def head_tile(device: torch.device, groups: int, tokens: int, exact: bool) -> Tile:
    """Choose the tile of the matmul in which each head has its own rows. One of DECODE_ROWS tokens takes fragments."""
    if tokens <= DECODE_ROWS and uses_fragments(device) and not exact:
        return fragment_tile(DECODE_ROWS, 16, max(power_of_two(groups), 4))
    if interpreted(device):
        return Tile(32, 128, 4, 4)
    if devices.is_intel(device):
        return INTEL_WITHOUT_DPAS if exact or devices.family(device) == "alchemist" else Tile(16, 32, 1, 4, 1, 256)
    if exact or _has_small_tiles(device):
        return Tile(16, 32, 1, 4)
    return Tile(16, 32, 4, 4, 2) if tokens <= DECODE_ROWS else Tile(64, 128, 2, 8, 2)


@functools.cache
def fragment_run(device: torch.device) -> int:
    """How many neighbouring weights the matrix unit takes from one thread, as Triton lays them out.

    Any value gives right results; a wrong one costs shuffles between threads.
    """
    return 4 if devices.family(device) == "cuda" else 2


def attention_tile(
    device: torch.device, head_size: int, exact: bool, coded: bool = False, biased: bool = False
) -> AttentionTile:
    """Choose prefill attention's tile. A `coded` cache has 8 bits, and decoding its keys takes registers.

    So does a relative bias, which is worked out for all the distances in a tile.
    """
    if interpreted(device):
        return AttentionTile(64, 64, 4, 1)
    if head_size > LARGE_HEAD:
        return _large_head_tile(device, head_size, exact, coded)
    if biased and not exact and devices.family(device) == "hopper":
        return AttentionTile(64, 64, 4, 1)
    if biased and not exact and devices.family(device) in ("battlemage", "cuda"):
        return AttentionTile(32, 16, 4, 1, 256, 32, 32) if devices.is_intel(device) else AttentionTile(64, 32, 8, 2)
    if devices.is_intel(device):  # each warp holds a dot's keys whole, so they come few and narrow
        if exact or devices.family(device) == "alchemist":
            return AttentionTile(32, 16, 32, 1, 256, 32)
        return AttentionTile(128, 16, 16, 1, 256, 64 if head_size > 128 else 32, 64)
    if devices.family(device) == "turing":  # whole heads of 256 would pass its 64 KB of shared memory
        return AttentionTile(32, 16, 8, 1, 0, 32)
    if devices.family(device) == "rocm":
        return AttentionTile(32, 16, 8, 1, 0, 32) if exact else AttentionTile(64, 16, 8, 1, 0, 64)
    if devices.family(device) == "hopper":
        return AttentionTile(16, 32, 4, 1) if exact else AttentionTile(64, 32 if head_size > 128 else 64, 4, 2)
    if exact:
        return AttentionTile(32 if head_size > 64 else 16, 16, 8, 1, 0, 32)
    if head_size > 128:  # four warps, or a whole head in one dot, would spill
        return AttentionTile(64, 32, 8, 2, 0, 128)
    # A third stage would pass a consumer card's 99 KB of shared memory.
    return AttentionTile(64, 32 if coded and head_size > 64 else 64, 4, 2)


def _large_head_tile(device: torch.device, head_size: int, exact: bool, coded: bool) -> AttentionTile:
    """No card's registers hold a tile's results for such a head, so several programs each compute some columns."""
    family = devices.family(device)
    if devices.is_intel(device):
        if exact or family == "alchemist":
            return AttentionTile(16, 16, 32, 1, 256, 32, 128)
        return AttentionTile(32, 16, 8, 1, 256, 64, 64)
    if family == "hopper" and not exact:
        if coded or head_size > 576:  # two stages would pass its shared memory
            return AttentionTile(64, 32, 4, 1, 0, 64, 256)
        return AttentionTile(128, 32, 8, 2, 0, 64, 256) if head_size <= 512 else AttentionTile(64, 32, 8, 2, 0, 64, 512)
    if family == "cuda" and not exact:  # these numbers of keys spill least
        return AttentionTile(32, 32 if coded else 16, 8, 1, 0, 64, 256)
    return AttentionTile(16, 16, 8, 1, 0, 32, 128)


def _has_small_tiles(device: torch.device) -> bool:
    """Turing and AMD's cards have 64 KB of shared memory, and need more registers for a dot."""
    return devices.family(device) in ("turing", "rocm")


def decode_tile(device: torch.device, head_size: int, exact: bool) -> AttentionTile:
    """Choose decode attention's tile. Its queries are the heads that share a KV head, padded to at least these."""
    if head_size > LARGE_HEAD and not (devices.is_intel(device) or interpreted(device)):
        if exact or _has_small_tiles(device):
            return AttentionTile(16, 16, 8, 1, 0, 32, 128)
        return AttentionTile(16, 32, 4, 2 if devices.family(device) == "hopper" else 1, 0, 64, 128)
    if _has_small_tiles(device):
        return AttentionTile(16, 16, 4, 1, 0, 32)
    if not devices.is_intel(device):
        is_wide = interpreted(device) or (head_size <= 128 and not exact)
        return AttentionTile(16, 64 if is_wide else 32, 4, 2)
    if exact or devices.family(device) == "alchemist":
        return AttentionTile(8, 32, 32, 1, 256, 32)
    return AttentionTile(8, 16, 2, 1, 256, 64 if head_size > 128 else 32, 64)


@functools.cache
def heads_per_program(device: torch.device, sharing: int, head_size: int) -> int:
    """Count the heads that a program of decode attention takes, of so many that share a KV head."""
    if devices.is_intel(device):  # more would spill
        most = 16 if head_size <= LARGE_HEAD else 8
    else:
        most = 32 if head_size <= LARGE_HEAD or devices.family(device) == "hopper" else 16
    return max(count for count in range(1, most + 1) if sharing % count == 0)


def sparse_tile(device: torch.device, head_size: int, exact: bool) -> AttentionTile:
    """Choose a tile as `decode_tile` does, for prefill tokens that each read their own blocks."""
    if exact or interpreted(device) or devices.is_intel(device) or _has_small_tiles(device):
        return decode_tile(device, head_size, exact)
    return AttentionTile(16, 32, 2, 2)


def score_tile(device: torch.device, is_decode: bool, exact: bool) -> AttentionTile:
    """Choose the tile of the indexer's scores."""
    if interpreted(device):
        return AttentionTile(64, 128, 4, 1)
    if devices.is_intel(device):
        if exact or devices.family(device) == "alchemist":
            return AttentionTile(16, 32, 32, 1, 256, 32)
        return AttentionTile(16, 64, 4, 1, 256, 32) if is_decode else AttentionTile(64, 64, 16, 1, 256, 32)
    if is_decode or exact:
        return AttentionTile(16, 32, 4, 1)
    return AttentionTile(32, 32, 8, 1, 0, 32) if _has_small_tiles(device) else AttentionTile(64, 128, 4, 2)


def select_block(device: torch.device, is_decode: bool) -> tuple[int, int]:
    """The scores that a token's program holds while it searches for the best, and its threads."""
    if devices.is_intel(device) or interpreted(device):
        return 2048, 512
    return (8192, 256) if is_decode else (4096, 128)


def delta_tiles(device: torch.device, exact: bool) -> tuple[AttentionTile, AttentionTile]:
    """Choose the delta rule's two prefill tiles. `keys` are a chunk's tokens, and `queries` the scan's columns."""
    if interpreted(device):
        return AttentionTile(32, 32, 4, 1), AttentionTile(128, 32, 4, 1)
    if devices.is_intel(device):
        if exact or devices.family(device) == "alchemist":
            return AttentionTile(16, 16, 16, 1, 256, 32), AttentionTile(16, 16, 16, 1, 256, 32)
        return AttentionTile(16, 16, 2, 1, 256, 32), AttentionTile(32, 16, 4, 1, 256, 32)
    if exact or devices.family(device) == "turing":
        return AttentionTile(16, 16, 4, 1, 0, 32), AttentionTile(16, 16, 4, 1, 0, 32)
    if devices.family(device) == "rocm":
        return AttentionTile(16, 16, 1, 1, 0, 32), AttentionTile(64, 16, 4, 1, 0, 32)
    return AttentionTile(32, 32, 1, 1), AttentionTile(64, 32, 4, 3)


@functools.cache
def delta_decode_options(device: torch.device, size: int) -> dict[str, Any]:
    """One program holds a head's whole state. WARPS of its warps share a column."""
    if devices.is_intel(device):
        return {"num_warps": 32, "WARPS": min(16, size), **_intel_registers(256)}
    return {"num_warps": 8, "WARPS": min(8, size)}


def state_mix_options(device: torch.device, block: int, is_step: bool) -> dict[str, Any]:
    """On NVIDIA, a step's program may take all registers. A chunk's leaves room for another, to hide its loads."""
    if devices.is_nvidia(device):
        limit = {} if is_step else {"maxnreg": 128}
        return {"num_warps": warps_of(min(max(block // 16, 128), 512), device), **limit}
    registers = _intel_registers(256) if devices.is_intel(device) else {}
    return {"num_warps": warps_of(min(max(block // 8, 128), 512), device), **registers}


def attention_splits(device: torch.device, tiles: int = 0) -> int:
    """Count the programs that share one token's keys in a decode step. A window has only so many `tiles` of them."""
    return 2 if interpreted(device) else min(power_of_two(tiles + 1), 32) if tiles else 32


@functools.cache
def rows_per_program(device: torch.device) -> int:
    """Count the rows that a program takes, in kernels that treat each token by itself."""
    return 32 if interpreted(device) else 1


class FetchTile(NamedTuple):
    programs: int
    copying_programs: int  # that run beside matmuls, and must leave those the card
    bytes: int  # that one takes at a time, or a strip if that is larger
    lanes: int  # blocks that it repacks at once
    copied: int  # words of 8 bytes that it has on the bus at once
    options: dict[str, Any]


@functools.cache
def fetch_tile(device: torch.device, from_host: bool) -> FetchTile:
    """A few programs fill the bus. Bytes that are on the card already are worth more of them."""
    if interpreted(device):
        return FetchTile(1, 1, 1 << 17, 2048, 4096, {})
    programs = (128, 16) if from_host else (512, 512)
    if devices.is_intel(device):
        return FetchTile(*programs, 8000, 128, 1024, {"num_warps": warps_of(128, device), **_intel_registers(256)})
    return FetchTile(*programs, 8000, 128, 2048, {"num_warps": 4})


@functools.cache
def write_back_tile(device: torch.device, to_host: bool) -> FetchTile:
    """The few programs that write to the host take long runs, to wait less often and to cut few lines in two."""
    tile = fetch_tile(device, to_host)
    return tile._replace(bytes=max(tile.bytes, 32000)) if to_host else tile
