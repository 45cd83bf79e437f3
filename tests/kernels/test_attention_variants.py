"""Windows, sinks, relative biases and latents, beyond the standard checks' shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from strata_triton.kernels import gpu
from strata_triton.kernels.heads import RelativeBias, ring_pages
from strata_triton.kernels.parity.attention import Attend, Rope
from strata_triton.kernels.parity.caches import HeadMatmul, LatentRope
from strata_triton.kernels.parity.check import moved, normal
from strata_triton.kernels.parity.memory import sample_cache, sequences_for
from strata_triton.kernels.parity.norms import NormRanges, SandwichNorm
from strata_triton.kernels.parity.recurrent import Delta


def in_both_forms(check):
    return [replace(check, is_decode=is_decode) for is_decode in (True, False)]


@pytest.mark.parametrize(
    "check",
    [
        *in_both_forms(Attend(4, 2, 32, torch.float32, True, True, sink_offset=1, window=100)),
        *in_both_forms(Attend(2, 1, 24, torch.float32, False, True, relative=(40, 5))),  # most keys are past its rows
        *in_both_forms(Attend(40, 1, 96, torch.float32, True, True, latent=64)),  # too many heads for one program
        *in_both_forms(HeadMatmul("F16", 3, 20, 24, 40, 28, torch.float32, True, True)),
        *in_both_forms(Delta(2, 6, 16, 4, True, True, True, grouped=True)),
        Rope(4, 2, 32, torch.float32, True, 8, False, True, keys_as_values=True, norms_values=True, window=5),
        LatentRope(20, 1, 96, torch.float32, True, 48, 131, 3, latent=64),
        NormRanges(70, 0, 101, 1, False),
        SandwichNorm(72, 2, True),
    ],
    ids=repr,
)
def test_uneven_shapes_match_the_reference(check, triton_device):
    assert check.run(triton_device).fault == ""


def test_a_windows_results_keep_their_bits_wherever_a_chunk_is_cut(triton_device):
    rng, (start, tokens, cut) = np.random.default_rng(0), (150, 100, 37)
    cache = replace(sample_cache(1, 32, torch.float16, window=70), ring=ring_pages(70 + tokens))
    sequences = sequences_for(cache, [(start, tokens)])
    first = cache.first_seen(start)
    cache.write(sequences.all_runs()[0], first, *normal(rng, 2, 1, start + tokens - first, 32))
    sequences, sinks = moved(sequences, triton_device), normal(rng, tokens, 4).to(triton_device)
    queries, relative, table = (
        normal(rng, *shape).half().to(triton_device) for shape in [(tokens, 4, 32), (tokens, 4, 16), (70, 16)]
    )

    def attend_from(token):
        biases = {"sinks": sinks[token:], "relative": RelativeBias(relative[token:], table)}
        return gpu.attend(queries[token:], cache, sequences.after(token), 0.2, **biases)

    assert torch.equal(attend_from(0)[cut:], attend_from(cut))
