import json
import math
import random

import pytest
import torch
import triton

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels.activation import CLAMPED
from strata_triton.kernels.epilogue import EpilogueForm
from strata_triton.kernels.gpu import matmul
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tiles import Tile
from strata_triton.kernels.tuning import choosing, table, tuner, workload
from strata_triton.kernels.tuning.candidates import candidates, default_path
from strata_triton.kernels.tuning.problems import (
    BUCKETS,
    DECODE_STEPS,
    PROMPTS,
    Choice,
    Measurement,
    Problem,
    Product,
    bucket_of,
    telling_lengths,
)
from tests.support.layer import PATHS, Layer

GATE_UP, DOWN = Product(("Q4_0", "Q4_0"), 96, 64), Product(("Q4_0",), 64, 96)
TILE = Tile(16, 64, 2, 4)
# As version 1 writes it. Every later release must read this.
VERSION_1 = """{"format": "strata_triton tuning", "version": 1, "device": "d", "driver": "1", "triton": "3.6.0",
"results": [
{"types": ["Q4_0"], "rows": 64, "columns": 96, "load": "3-12", "paths": {"xmx": {"microseconds": 5.5, "error": 0.0003,
 "tile": {"tokens": 48, "rows": 128, "groups": 4, "warps": 8, "stages": 3, "registers": 96}}}}]}"""


@pytest.fixture
def layer(triton_device):
    return Layer(triton_device, ("Q4_0",) * 3, experts=2)


@pytest.fixture
def taken(monkeypatch):
    """The choices that matmuls run with."""
    choices, multiply = [], matmul.multiply
    monkeypatch.setattr(matmul, "multiply", lambda *given: (choices.append(given[5]), multiply(*given)))
    return choices


def store(device, product, load, times, tile=TILE):
    outcome = {path: Measurement(tile, time, 1e-4) for path, time in times.items()}
    table.add(table.Key.of(device), {Problem(product, bucket_of(load)): outcome})
    choosing.forget()


def chosen(layer, load, rules):
    gate, up, down = (tensor._matrices for tensor in layer.tensors)
    return [choosing.choose(parts, load, False, rules).path for parts in ((gate, up), (down,))]


def test_each_matmul_takes_its_own_stored_path_and_tile(layer, taken):
    store(layer.device, GATE_UP, 10, {"xmx": 9, "xmx-staged": 3, "onemkl": 5})
    store(layer.device, DOWN, 10, {"xmx": 2}, Tile(48, 128, 4, 4))
    layer.check(*layer.inputs(10))
    assert taken == [Choice("xmx-staged", TILE), Choice("xmx", Tile(48, 128, 4, 4))]
    assert chosen(layer, 13, PathRules()) == [default_path(devices.family(layer.device))] * 2  # another bucket


@pytest.mark.parametrize(("value", "path"), [("0", "onemkl"), ("1", "xmx-staged"), ("2", "xmx")])
def test_the_switch_names_the_prompt_path_and_the_keyword_wins(value, path, layer, taken, monkeypatch):
    monkeypatch.setenv("STRATA_PF_XMX", value)
    other = PATHS[PATHS.index(path) - 1]
    layer.run(*layer.inputs(9))
    layer.run(*layer.inputs(1))
    layer.run(*layer.inputs(1), path=other)
    assert [choice.path for choice in taken] == [path, path, "matvec", "matvec", other, other]


def test_staged_gate_and_up_go_to_the_library_above_the_limit(layer, monkeypatch):
    staged, mixed = ["xmx-staged"] * 2, ["onemkl", "xmx-staged"]
    assert [chosen(layer, load, PathRules.given("xmx-staged")) for load in (250, 250.5)] == [staged, mixed]
    store(layer.device, GATE_UP, 300, {"xmx": 1, "xmx-staged": 3, "onemkl": 5})
    store(layer.device, GATE_UP, 100, {"xmx": 1, "xmx-staged": 5, "onemkl": 3})
    assert [chosen(layer, load, PathRules.given("xmx-staged")) for load in (300, 100)] == [staged, mixed]
    monkeypatch.setenv("STRATA_PF_XMX_GU_MAX", "100")
    assert [chosen(layer, load, PathRules.given("xmx-staged")) for load in (100, 300)] == [staged, mixed]
    assert chosen(layer, 100, PathRules.given("xmx-staged", gate_up_max=0)) == mixed
    assert chosen(layer, 300, PathRules.given("xmx")) == ["xmx"] * 2


def test_a_path_that_failed_on_this_device_is_refused(layer):
    store(layer.device, DOWN, 10, {"onemkl": 5})
    inputs = layer.inputs(10)
    layer.check(*inputs)
    with pytest.raises(st.StrataError, match="no xmx kernel that works for down Q4_0 64x96"):
        layer.run(*inputs, path="xmx")


def test_an_explicit_staged_path_is_not_sent_to_a_library_that_failed(layer):
    store(layer.device, GATE_UP, 300, {"xmx-staged": 5})
    assert chosen(layer, 300, PathRules("xmx-staged"))[0] == "xmx-staged"


@pytest.mark.parametrize(("longest", "experts", "top_k"), [(4096, 512, 10), (5000, 7, 3), (5, 128, 8), (300, 2, 2)])
def test_the_dry_runs_lengths_meet_every_choice(longest, experts, top_k):
    def kinds(lengths, limit):
        return {n > 8 and (bucket_of(n * top_k / experts), n * top_k / experts > limit) for n in lengths}

    for limit in (0, 7, 250):
        assert kinds(telling_lengths(longest, experts, top_k), limit) == kinds(range(1, longest + 1), limit)


def test_version_1_is_read_whole_and_kept_when_more_is_added():
    key = table.Key("d", "1", "3.6.0")
    key.path.parent.mkdir(parents=True)
    key.path.write_text(VERSION_1)
    old = {Problem(DOWN, PROMPTS[1]): {"xmx": Measurement(Tile(48, 128, 4, 8, 3, 96), 5.5, 3e-4)}}
    assert table.stored(key) == old
    table.add(key, new := {Problem(GATE_UP, DECODE_STEPS): {"matvec": Measurement(Tile(1, 8, 16, 4), 2.0, 1e-3)}})
    assert table.stored(key) == old | new
    assert list(key.path.parent.iterdir()) == [key.path]
    assert [table.stored(key._replace(**{name: "other"})) for name in key._fields] == [{}] * 3


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param(VERSION_1[:150], "damaged", id="cut short"),
        pytest.param("", "damaged", id="empty"),
        pytest.param("[" * 100_000, "damaged", id="nested"),
        pytest.param('{"name": "another program"}', "damaged", id="foreign"),
        pytest.param(VERSION_1.replace('"version": 1', '"version": 2'), "version 1", id="newer"),
        pytest.param(VERSION_1.replace('"d"', '"Arc B580"'), "for Arc B580", id="another card"),
        pytest.param(VERSION_1.replace('"tokens": 48', '"tokens": 50'), "damaged", id="impossible tile"),
        pytest.param(VERSION_1.replace("5.5", "NaN"), "damaged", id="impossible time"),
    ],
)
def test_a_bad_file_is_ignored_with_a_warning_and_never_overwritten(text, reason, caplog):
    key = table.Key("d", "1", "3.6.0")
    key.path.parent.mkdir(parents=True)
    key.path.write_text(text)
    assert table.stored(key) == {}
    assert reason in caplog.text and str(key.path) in caplog.text
    table.add(key, {})
    assert key.path.with_suffix(".0.bak").read_text() == text


def test_mangled_files_never_raise():
    key, rng = table.Key("d", "1", "3.6.0"), random.Random(0)
    key.path.parent.mkdir(parents=True)
    words = VERSION_1.replace(",", " ,").replace("}", " }").split()
    for _ in range(300):
        at = rng.randrange(len(words))
        other = rng.choice(["null", "[]", "{}", "1e999", "-1", '"x"', "true", "[[1]]", "9" * 5000])
        key.path.write_text(" ".join([*words[:at], other, *words[at + 1 :]]))
        assert len(table.stored(key)) <= 1


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    key = table.Key("d", "1", "3.6.0")
    key.path.parent.mkdir(parents=True)
    key.path.write_text(VERSION_1)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(table.os, "fsync", full)
    with pytest.raises(st.StrataError, match="No space left"):
        table.add(key, {})
    assert [path.read_text() for path in key.path.parent.iterdir()] == [VERSION_1]


def test_the_h100s_table_is_shipped_and_the_users_results_come_first(monkeypatch):
    key = table.Key("NVIDIA H100 80GB HBM3", "any driver", triton.__version__)
    shipped, product = table.shipped(key), Product(("IQ3_XXS", "IQ3_XXS"), 640, 2560)
    assert all(set(shipped[Problem(product, bucket)]) == set(PATHS) for bucket in PROMPTS)
    monkeypatch.setattr(devices, "name_and_driver", lambda device: key[:2])
    store(torch.device("cpu"), product, 10, {"onemkl": 1})
    known = choosing._known(torch.device("cpu"))
    usable = choosing.still_usable(torch.device("cpu"), shipped)
    assert [problem for problem in usable if known[problem] != shipped[problem]] == [Problem(product, PROMPTS[1])]


@pytest.mark.parametrize(("family", "tokens"), [("cuda", 8), ("battlemage", 1)])
def test_a_decode_result_for_the_other_form_of_the_kernel_is_passed_over(monkeypatch, family, tokens):
    device, problem = torch.device("cpu"), Problem(GATE_UP, DECODE_STEPS)
    monkeypatch.setattr(devices, "family", lambda device: family)
    for tile in (Tile(1, 8, 16, 4), Tile(8, 32, 16, 8)):
        known = {problem: {"matvec": Measurement(tile, 2.0, 1e-3)}}
        assert choosing.still_usable(device, known) == (known if tile.tokens == tokens else {})


@pytest.mark.parametrize("family", ["hopper", "cuda", "turing", "rocm", "battlemage", "alchemist", "interpreter"])
def test_every_candidate_can_be_stored(family):
    key = table.Key(family, "1", "3")
    for product in (GATE_UP, Product(("F16",), 2560, 512)):
        for problem in (Problem(product, bucket) for bucket in BUCKETS):
            for path, tile, _ in candidates(family, problem):
                record = table.as_text(key, {problem: (outcome := {path: Measurement(tile, 1.0, 0.0)})})
                assert table._entry(json.loads(record)["results"][0]) == (problem, outcome)


def test_register_modes_are_spelled_for_the_vendor_and_the_version(monkeypatch):
    tile, card = TILE._replace(registers=256), torch.device("cpu")
    for family, limit in [("cuda", 256), ("rocm", None), ("battlemage", None)]:
        monkeypatch.setattr(devices, "family", lambda device, family=family: family)
        monkeypatch.setattr(devices, "is_nvidia", lambda device, family=family: family == "cuda")
        assert tile.config(card).all_kwargs().get("maxnreg") == limit
    for version, expected in [("3.3.0", "large"), ("3.6.0+git", "256"), ("3.10.0", "256")]:
        monkeypatch.setattr(triton, "__version__", version)
        options = tile.config(card).all_kwargs()
        assert (options["grf_mode"], "maxnreg" in options) == (expected, False)


def tune(device, monkeypatch, tiles):
    monkeypatch.setattr(tuner, "candidates", lambda *_: [Choice("xmx", tile) for tile in tiles])
    tuning = tuner.Tuner(device, math.inf, lambda amount: None)
    ((_, outcome),) = tuning.tune(DOWN, 4, 2, [PROMPTS[1]])
    return outcome, tuning.skipped


@pytest.mark.parametrize("fault", ["wrong values", "writes nothing"])
def test_the_fastest_candidate_wins_only_if_it_matches_the_reference(fault, triton_device, monkeypatch, caplog):
    slow, fast, broken = (TILE._replace(rows=rows) for rows in (32, 64, 128))
    multiply = workload.multiply

    def faulty(x, weights, up, routes, out, choice, exact):
        if choice.tile != broken or fault == "wrong values":
            multiply(x * 1.01 if choice.tile == broken else x, weights, up, routes, out, choice, exact)

    monkeypatch.setattr(workload, "multiply", faulty)
    monkeypatch.setattr(workload.Trial, "microseconds", lambda trial: 1000 / trial._choice.tile.rows)
    outcome, skipped = tune(triton_device, monkeypatch, [slow, fast, broken])
    assert outcome["xmx"].tile == fast and outcome["xmx"].error < 1e-3
    assert [choice.tile for _, choice, _ in skipped] == [broken]
    assert "does not match the reference" in caplog.text


def test_a_candidate_that_does_not_compile_is_skipped_and_reported(triton_device, monkeypatch, caplog):
    impossible = TILE._replace(groups=3)  # Triton's shapes are powers of two
    outcome, skipped = tune(triton_device, monkeypatch, [impossible, TILE])
    assert outcome["xmx"].tile == TILE
    assert [choice.tile for _, choice, _ in skipped] == [impossible]
    assert "skipped xmx" in caplog.text and "power of 2" in caplog.text


def test_a_gpu_compiles_nothing_after_load(tiny, triton_device, monkeypatch):
    if triton_device.type == "cpu":
        pytest.skip("needs a GPU")
    for path in ("auto", *PATHS):
        with st.load(tiny.gguf, device=str(triton_device), prefill=700, prompt_path=path) as llm:
            with monkeypatch.context() as after_load:
                after_load.setattr(triton.compiler.compiler.CompiledKernel, "__init__", None)
                for length in (1, 2, 9, 16, 31, 64, 257, 626, 701, 716):
                    assert llm.logits([1] * length).shape[0] == length


@pytest.mark.parametrize(
    ("product", "form"),
    [(GATE_UP, EpilogueForm(CLAMPED, (False, True), (True, True))), (DOWN, EpilogueForm(scaled=(True, False)))],
    ids=["gate/up", "down"],
)
def test_candidates_are_checked_and_timed_with_the_models_epilogue(product, form, triton_device, monkeypatch):
    forms, multiply = set(), workload.multiply

    def noting(x, weights, up, *rest, **options):
        forms.add(EpilogueForm.of([weights, up] if up else [weights]))
        multiply(x, weights, up, *rest, **options)

    monkeypatch.setattr(workload, "multiply", noting)
    tuning = tuner.Tuner(triton_device, math.inf, lambda count: None)
    outcomes = dict(tuning.tune(product, 3, 2, [DECODE_STEPS, PROMPTS[0]], form))
    assert forms == {form} and not tuning.skipped
    assert [sorted(outcome) for outcome in outcomes.values()] == [["matvec"], sorted(PATHS)]


@pytest.mark.parametrize("columns", [512, 640, 704, 768, 1152, 1536, 2880])
def test_downs_default_decode_tile_takes_a_row_in_few_steps(columns):
    tile = candidates("hopper", Problem(Product(("MXFP4",), 2048, columns), DECODE_STEPS))[0].tile
    assert 2 <= math.ceil(columns / 32 / tile.groups) <= 6
