"""The default kernels, compiled for cards on which they have never run. Each card needs a process of its own."""

import json

import pytest

from tests.support.command import run_python
from tests.support.targets import CARDS, has_compilers

# The quick ones cover both sizes of shared memory, 99 and 64 KB.
_QUICK, _OTHERS = ["sm_86", "gfx1100"], ["sm_75", "sm_120", "gfx1201"]


@pytest.mark.skipif(not has_compilers(), reason="this Triton has no NVIDIA compiler")
@pytest.mark.parametrize(
    ("card", "form"),
    [
        *((card, "short") for card in _QUICK),
        *(pytest.param(card, "full", marks=pytest.mark.slow) for card in _QUICK + _OTHERS),
    ],
)
def test_the_defaults_fit_the_card(card, form):
    done = run_python("-m", "tests.support.compile_defaults", card, form)
    assert done.returncode == 0, done.stderr[-4000:]
    binaries = list(map(json.loads, done.stdout.splitlines()))
    assert [binary for binary in binaries if binary["shared"] > CARDS[card].shared_bytes] == []
    prompt_attention = [binary for binary in binaries if binary["kernel"] == "_prompt_kernel"]
    assert prompt_attention
    if card.startswith("sm_"):
        assert [binary for binary in prompt_attention if binary["spilled"]] == []
        # If the compiler loses sight of a page's alignment, it reads the keys one by one.
        without_scales = [binary for binary in prompt_attention if "8 bits" not in binary["check"]]
        assert [binary for binary in without_scales if binary["loads_single_halves"]] == []
    assert any(binary["assembly"] for binary in binaries) == card.startswith("sm_")
