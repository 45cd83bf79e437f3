"""One card of each family, as Intel's Triton and IGC are told of it."""

from typing import NamedTuple


class Card(NamedTuple):
    family: str
    name: str
    sub_group_sizes: tuple
    has_block_loads: bool
    has_float64: bool
    shared_bytes: int  # for one program
    platform: tuple  # product, core, PCI device and IP version, in the numbers of IGC's igfxfmid.h
    size: tuple  # Xe cores, and vector engines in each
    disassembler: str  # iga64's name for it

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


def _ip_version(major, minor, revision):
    return major << 22 | minor << 14 | revision


_B580 = 1274, 0xC09, 0xE20B, _ip_version(20, 1, 4)
_A770 = 1270, 0xC07, 0x56A0, _ip_version(12, 55, 8)
CARDS = {
    "battlemage": Card("battlemage", "Arc B580", (16, 32), True, True, 128 << 10, _B580, (20, 8), "2"),
    "alchemist": Card("alchemist", "Arc A770", (8, 16, 32), False, False, 64 << 10, _A770, (32, 16), "12p71"),
}
