"""One card of each family, as Intel's Triton and IGC are told of it."""

from typing import NamedTuple


class Card(NamedTuple):
    family: str
    name: str
    sub_group_sizes: tuple
    has_block_loads: bool
    has_float64: bool
    shared_bytes: int  # for one program
    target: str  # ocloc's name for it
    disassembler: str  # iga64's name for it
    simulated: tuple  # the driver's name for it, and its slices x cores x vector engines

    @property
    def properties(self):
        return {
            "name": self.name,
            "sub_group_sizes": list(self.sub_group_sizes),
            "max_work_group_size": 1024,
            "max_num_sub_groups": 1024 // min(self.sub_group_sizes),
            "has_fp64": self.has_float64,
            "has_subgroup_2d_block_io": self.has_block_loads,
            "has_subgroup_matrix_multiply_accumulate": True,
        }


CARDS = {
    "battlemage": Card("battlemage", "Arc B580", (16, 32), True, True, 128 << 10, "bmg-g21", "2", ("bmg", "5x4x8")),
    "alchemist": Card(
        "alchemist", "Arc A770", (8, 16, 32), False, False, 64 << 10, "acm-g10", "12p71", ("dg2", "8x4x16")
    ),
}
