import itertools

import numpy as np
import pytest
import torch

from strata_triton.kernels.activation import Glu
from strata_triton.kernels.backend import kernels_for
from strata_triton.kernels.gpu import attention, cast, norm, rope, routing, staging
from strata_triton.kernels.gpu.library import plan_batches
from strata_triton.kernels.heads import HeadNorms, RopeTable
from strata_triton.kernels.parity.check import moved
from strata_triton.kernels.parity.memory import SampleSequences, sample_cache
from strata_triton.kernels.paths import staged_experts
from strata_triton.kernels.router import SOFTMAX, Router, Routing, choose_experts_reference
from strata_triton.kernels.scaled import Results
from tests.support.blocks import random_tensor, relative_error

both_precisions = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float16, 6e-4)])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "width"), [(1, 2048), (37, 160)])
def test_add_norm(tokens, width, device):
    residual, branch, weight = torch.randn(tokens, width), torch.randn(tokens, width), torch.randn(width)
    updated = residual.to(device, copy=True)
    found = kernels_for(device).add_norm(updated, branch.to(device), 0.22, weight.to(device), 1e-2)
    assert relative_error(found, norm.add_norm_reference(residual, branch, 0.22, weight, 1e-2)) < 1e-6
    assert relative_error(updated, residual) < 1e-6


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 128, 8), (40, 530, 10), (3, 7, 7), (2, 1, 1)])
def test_choose_experts(tokens, experts, top_k, device):
    logits = (4 * torch.randn(tokens, experts) - 9).round(decimals=1)  # with ties, and of either sign
    ids, routing_weights = kernels_for(device).choose_experts(logits.to(device), top_k)
    expected_ids, expected_weights = choose_experts_reference(logits, top_k)
    assert torch.equal(ids.cpu(), expected_ids)
    assert relative_error(routing_weights, expected_weights) < 1e-6


ROUTINGS = {
    "gpt-oss": (128, 4, SOFTMAX, (True, False)),
    "softmax that is not renormalised": (20, 6, Routing(False, False, 16.0), (False, False)),
    "biased softmax": (20, 3, Routing(False, True), (True, True)),
    "GLM": (64, 4, Routing(True, True, 1.8), (False, True)),
    "sigmoid that is not renormalised": (7, 7, Routing(True, False), (False, False)),
    "DeepSeek-V3": (256, 8, Routing(True, True, 2.5, 8, 4), (False, True)),
    "groups of five": (15, 6, Routing(True, True, 1.0, 3, 2), (False, True)),
    "groups without a bias": (24, 4, Routing(False, False, 1.0, 6, 1), (False, False)),
}


def route_one_token(logits, top_k, routing, choice_bias):
    """Follow the models' descriptions in plain Python."""
    odds = 1 / (1 + np.exp(-logits)) if routing.sigmoid else np.exp(logits) / np.exp(logits).sum()
    scores, groups = odds + choice_bias, np.split(np.arange(len(logits)), routing.groups)
    kept = sorted(groups, key=lambda group: -sum(sorted(scores[group])[-2:]))[: routing.groups_used]
    ids = sorted(sorted(np.concatenate(kept)), key=lambda expert: -scores[expert])[:top_k]
    return ids, odds[ids] / (odds[ids].sum() if routing.normed else 1) * routing.scale


@pytest.mark.parametrize("name", ROUTINGS)
def test_each_way_of_routing(name, device):
    (experts, top_k, routing, biased), draws = ROUTINGS[name], torch.Generator().manual_seed(0)
    logits = (2 * torch.randn(33, experts, generator=draws)).round(decimals=1)  # with ties
    biases = [torch.randn(experts, generator=draws) / 3 - 1 if is_biased else None for is_biased in biased]
    logit_bias, choice_bias = (0 if bias is None else bias.double().numpy() for bias in biases)
    expected = [route_one_token(row / 2 + logit_bias, top_k, routing, choice_bias) for row in logits.double().numpy()]
    expected_ids, expected_weights = (torch.from_numpy(np.array(part)) for part in zip(*expected, strict=True))
    router = Router(routing, 0.5, *biases)
    found = kernels_for(device).choose_experts(logits.to(device), top_k, moved(router, device))
    for ids, routing_weights in (found, choose_experts_reference(logits, top_k, router)):
        assert ids.tolist() == expected_ids.tolist()
        assert relative_error(routing_weights, expected_weights) < 1e-6


@pytest.mark.parametrize("routing", [SOFTMAX, Routing(True), Routing(False, True, 1.0, 3, 2)], ids=repr)
def test_a_nan_logit_gives_valid_ids_and_nan_routing_weights(routing, device):
    logits = torch.randn(2, 9)
    logits[0, 3], logits[1] = -torch.nan, torch.nan
    ids, routing_weights = kernels_for(device).choose_experts(logits.to(device), 3, Router(routing))
    assert ids.min() >= 0 and ids.max() < 9 and routing_weights.isnan().all()


@pytest.mark.parametrize("weight_scale", [None, 0.5])
def test_the_shared_experts_activations_with_and_without_a_weight(weight_scale, device):
    projected, glu = torch.randn(3, 2 * 40 + 8 + 5), Glu(gate_scale=2.0, up_scale=3.0, weight_scale=weight_scale)
    *_, hidden = kernels_for(device).route_with_shared(projected.to(device), 5, 2, 40, True, 0, Router(), glu)
    found = hidden if isinstance(hidden, torch.Tensor) else hidden.values[:, :40] * hidden.scales[:, None]
    weight = 1 if weight_scale is None else (projected[:, 80:81] / 2).sigmoid()
    expected = torch.nn.functional.silu(2 * projected[:, :40]) * 3 * projected[:, 40:80] * weight
    assert relative_error(found, expected) < 1e-6


@pytest.mark.parametrize(
    ("routes", "experts", "heights"), [(1, 5, (16, 16)), (9000, 7, (16, 96)), (64, 1, (64, 1)), (300, 40, (32, 16))]
)
def test_sort_routes(routes, experts, heights, triton_device):
    ids = (torch.rand(routes, 1) ** 3 * experts).int()
    order, bounds, spans = routing.sort_routes(ids.to(triton_device), experts, heights)
    order, expected = order.tolist(), [of_expert.tolist() for of_expert in routing.sort_routes_reference(ids, experts)]
    assert [sorted(order[begin:end]) for begin, end in itertools.pairwise(bounds.tolist())] == expected
    for height in heights:
        found = [[] for _ in range(experts)]
        for expert, begin, end in spans[height].tolist():
            found[expert] += order[begin : min(begin + height, end)]
        assert [sorted(of_expert) for of_expert in found] == expected


@pytest.mark.parametrize("span", [0, 128])
def test_combine(span, triton_device):
    values, ids, routing_weights = torch.randn(35 * 3, 1100).half(), torch.randint(5, (35, 3)), torch.rand(35, 3)
    scales = torch.rand(35 * 3, 9) if span else torch.ones(35 * 3, 9)
    results = Results(values.to(triton_device), scales.to(triton_device) if span else None, span)
    found = routing.combine(results, ids.to(triton_device), routing_weights.to(triton_device), 5)
    expected = routing.combine_reference(values * scales[:, torch.arange(1100) // 128], ids, routing_weights, 5)
    assert relative_error(found, expected) < 1e-6


@both_precisions
def test_stage_reuses_one_buffer_for_the_routed_experts(dtype, tolerance, triton_device):
    rng = np.random.default_rng(0)
    tensors, values = zip(
        *(random_tensor(name, (40, 13, 64), triton_device, rng) for name in ("Q4_1", "Q2_0")), strict=True
    )
    routed = torch.arange(1, 40, 2)
    routes = routing.sort_routes(routed.flip(0)[:, None].to(triton_device), 40, (16, 16))
    experts, batches = routed.to(triton_device), []
    for first, batch in staging.stage([tensor._matrices for tensor in tensors], experts, [16, 4], routes, dtype):
        assert (
            relative_error(batch, staging.stage_reference(values, routed[first : first + 16], torch.float64))
            < tolerance
        )
        batches.append(batch)
    assert [len(batch) for batch in batches] == [16, 4]
    assert batches[0].data_ptr() == batches[1].data_ptr()


def test_the_library_gets_every_route_once_in_well_filled_batches():
    loads = (np.random.default_rng(0).lognormal(3, 1.5, 200)).astype(int) * (np.arange(200) % 7 > 0)
    experts, batches = plan_batches(np.cumsum([0, *loads]), 16)
    owners = np.repeat(np.arange(200), loads)
    for expert, places in zip(experts, itertools.chain(*batches), strict=True):
        assert places[places >= 0].tolist() == np.flatnonzero(owners == expert).tolist()
        assert loads[expert] + 15 >= 0.75 * len(places)
    assert sorted(experts) == np.flatnonzero(loads).tolist()
    assert max(map(len, batches)) == 16


def test_the_staging_buffer_is_bounded():
    assert [staged_experts(mib << 20) for mib in (1, 8, 9, 100, 500)] == [16, 16, 14, 1, 1]


@both_precisions
@pytest.mark.parametrize(("step", "run"), [(1, 32), (4, 2), (4, 4)])
def test_cast_rows(step, run, dtype, tolerance, triton_device):
    x = torch.randn(35, 160) * torch.logspace(-9, 9, 35)[:, None]
    x[3] = 0
    expected, expected_scales = cast.cast_rows_reference(x, dtype, step, run)
    totals = torch.empty(35, expected.shape[1] // 16, device=triton_device)
    found, scales, _ = cast.cast_rows(cast.Activations(x.to(triton_device)), dtype, step, run, totals)
    assert relative_error(totals[:, :10], (x / expected_scales[:, None]).unflatten(1, (10, 16)).sum(2)) < 1e-6
    assert relative_error(found, expected) < tolerance
    torch.testing.assert_close(scales.cpu(), expected_scales, rtol=1e-6, atol=0)


@both_precisions
@pytest.mark.parametrize(("size", "rotated", "interleaved", "normed"), [(64, 64, True, False), (80, 48, False, True)])
def test_rotate_and_cache(size, rotated, interleaved, normed, dtype, tolerance, device):
    projected, weights = torch.randn(30, (6 + 2 * 2) * size), torch.randn(2, size)
    projected[:, -size:] *= torch.logspace(-9, 3, size)  # values through all of float16's range

    def run(function, place):
        cache = sample_cache(2, size, dtype)
        sequences = moved(SampleSequences.of([(240, 30)], page_bytes=cache.values.end), place)
        norms = HeadNorms(weights.to(place), 1e-2) if normed else None
        rope_table = RopeTable.build(270, rotated, 1e4, interleaved, place)
        queries = function(projected.to(place), norms, rope_table, cache, sequences)
        on_host = moved(sequences, "cpu")
        return queries, *cache.read(*on_host.all_runs(), 512)

    queries, keys, values = run(kernels_for(device).rotate_and_cache, device)
    expected_queries, expected_keys, expected_values = run(rope.rotate_and_cache_reference, "cpu")
    assert relative_error(queries, expected_queries) < tolerance
    assert relative_error(keys[:, 240:270], expected_keys[:, 240:270]) < tolerance
    assert torch.equal(keys.isnan(), expected_keys.isnan())
    torch.testing.assert_close(values, expected_values, rtol=0, atol=0, equal_nan=True)


@both_precisions
@pytest.mark.parametrize(
    ("tokens", "start", "size"),
    [
        pytest.param(1, 0, 64, id="first token"),
        pytest.param(3, 2200, 128, id="verify batch over several rounds of splits"),
        pytest.param(8, 60, 80, id="verify batch across a block, odd head size"),
        pytest.param(150, 0, 64, id="first chunk"),
        pytest.param(9, 251, 80, id="later chunk across a page, odd head size"),
    ],
)
def test_attend(tokens, start, size, dtype, tolerance, device):
    backend, cache = kernels_for(device), sample_cache(2, size, dtype)
    sequences = SampleSequences.of([(start, tokens)], page_bytes=cache.values.end)
    cache.write(*sequences.all_runs(), 0, *torch.randn(2, 2, start + tokens, size))
    queries = torch.randn(tokens, 6, size).to(dtype)
    expected = attention.attend_reference(queries, cache, sequences, 0.2)
    queries = queries.to(device) if backend.attend is attention.attend else queries.float()
    found = backend.attend(queries, cache, moved(sequences, device), 0.2)
    assert relative_error(found, expected) < tolerance
