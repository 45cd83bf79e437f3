"""Where the CPU's attention finds a position's keys."""

import numpy as np
import pytest
import torch

from strata_triton.kernels.cpu.attention import _row_addresses
from strata_triton.kernels.sequences import PAGES, Region, Run


def test_rows_lie_in_their_pages_and_none_beyond_the_table():
    run = Run(slice(0, 1), 0, np.array([0] * PAGES + [1 << 40, 1 << 20]), page=4)
    keys = Region(64, (2, 4, 8), torch.float16)
    assert _row_addresses(run, keys, np.array([0, 3, 5])).tolist() == [(1 << 40) + 64, (1 << 40) + 112, (1 << 20) + 80]
    with pytest.raises(IndexError):
        _row_addresses(run, keys, np.array([8]))
