"""Experts go back from their slots to the file's layout."""

import numpy as np
import pytest
import torch

from strata_triton.kernels.backend import kernels_for, runs_triton
from strata_triton.kernels.expert_shape import CopyList, ExpertShape, addresses_in
from strata_triton.kernels.formats.layouts import GROUP, layout_of
from strata_triton.kernels.gpu import fetching
from strata_triton.kernels.gpu.repack import repack_reference
from strata_triton.kernels.parity.write_back import WriteBack
from strata_triton.kernels.tiles import interpreted
from strata_triton.support.ggml_types import BY_NAME
from tests.support.blocks import TYPES


def random_bytes(*shape):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def copy_list(sources, targets):
    return CopyList(*torch.from_numpy(CopyList.packed(addresses_in(sources), addresses_in(targets))).to(sources.device))


@pytest.mark.parametrize("name", TYPES)
def test_the_reference_undoes_repacking(name):
    layout = layout_of(name)
    block_bytes = BY_NAME[name].size_of([GROUP * layout.block_groups])
    rows = random_bytes(16, 3 * block_bytes)
    assert torch.equal(fetching.unpack_reference(repack_reference(rows[None], layout, block_bytes), layout, 3), rows)


@pytest.mark.parametrize("name", TYPES)
def test_the_kernel_matches_its_reference(name, triton_device):
    """With three blocks in a row, blocks start at every alignment that their size allows."""
    columns = 3 * GROUP * layout_of(name).block_groups
    assert WriteBack(name, columns, pinned=True).run(triton_device) == (0, "")


@pytest.mark.parametrize(
    "matrices",
    [[("Q4_0", 24, 96), ("Q4_0", 24, 96), ("MXFP4", 13, 32)], [("Q5_0", 20, 32), ("Q4_1", 20, 32), ("F16", 3, 20)]],
    ids=["joined gate and up", "padded rows and columns"],
)
def test_it_undoes_fetch_and_writes_only_its_part(matrices, device, monkeypatch):
    if runs_triton(device) and interpreted(device):  # as on a card: programs share runs, which take several steps
        tile = fetching.write_back_tile(device, False)._replace(copying_programs=3, bytes=1800, lanes=64, copied=128)
        monkeypatch.setattr(fetching, "write_back_tile", lambda *_: tile)
    kernels = kernels_for(device)
    shape = ExpertShape.of([(BY_NAME[name], *size) for name, *size in matrices], runs_triton(device))
    raw = random_bytes(2, shape.raw_bytes).to(device)
    slots = torch.zeros(2, shape.slot_bytes, dtype=torch.uint8, device=device)
    for part in shape.fetched_parts:
        kernels.fetch(copy_list(raw, slots), part, False)
    for part in shape.fetched_parts:
        rows = part.rows + (-part.rows % 8 if runs_triton(device) else 0)
        inside = slice(part.raw_offset, part.raw_offset + rows * part.row_bytes)
        found, expected = ~raw, ~raw
        expected[:, inside] = raw[:, inside]
        kernels.write_back(copy_list(slots, found), part, False)
        assert torch.equal(found, expected)
