"""Profiles, tuning files and the record of checks, with anything at all in them."""

import contextlib
import json
import math
import os

import pytest
import torch

import strata_triton as st
from strata_triton.kernels.parity.check import Verdict
from strata_triton.kernels.parity.ledger import Ledger
from strata_triton.kernels.parity.weights import Expand
from strata_triton.kernels.paths import PathRules
from strata_triton.kernels.tiles import Tile
from strata_triton.kernels.tuning import choosing, table
from strata_triton.kernels.tuning.problems import DECODE_STEPS, PROMPTS, Measurement, Problem, Product
from strata_triton.modelfile import open_model
from strata_triton.models import read_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.experts.profile import ExpertProfiles
from strata_triton.runtime.timeline import Timeline
from strata_triton.support.settings import PATHS
from tests.support.fuzzing import allocating_under, assert_one_line, fuzz, mutate_bytes, mutate_value
from tests.support.headers import RawHeader
from tests.support.placement import write_strp

CPU, CHECK, MEMORY = torch.device("cpu"), Expand("F32", 256), 2 << 20
GATE_UP = Product(("Q4_0", "Q4_0"), 96, 64)
RESULTS = {
    Problem(GATE_UP, DECODE_STEPS): {"matvec": Measurement(Tile(1, 8, 16, 4), 2.0, 1e-3)},
    Problem(GATE_UP, PROMPTS[1]): {path: Measurement(Tile(16, 64, 2, 4), 5.5, 3e-4) for path in PATHS},
}


def damaged(content, rng):
    if rng.random() < 0.3:
        return mutate_bytes(json.dumps(content).encode(), rng)
    return json.dumps(mutate_value(content, rng)).encode()


def write_huge(path):
    with path.open("wb") as file:
        file.truncate(15 << 20)


def write_pipe(path):
    if not hasattr(os, "mkfifo"):
        pytest.skip("needs named pipes")
    os.mkfifo(path)


NO_SMALL_FILE = [write_huge, write_pipe, os.mkdir]


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    """Of a model with 2 layers of 4 experts."""
    file = open_model(RawHeader.of("qwen3-30b").write(tmp_path_factory.mktemp("hollow") / "m.gguf"))
    return ExpertProfiles(read_model(file), LoadOptions())


@pytest.fixture
def key():
    key = table.Key.of(CPU)
    key.path.parent.mkdir(parents=True)
    return key


@pytest.fixture
def ledger_path():
    (ledger := Ledger(CPU)).add({CHECK: Verdict(1e-7)})
    return ledger.path


def test_damaged_profiles(profiles, tmp_path):
    path, pairs = tmp_path / "profile", [[1, 3], [0, 2], [1, 0]]
    ours, strp = profiles.header() | {"ranking": pairs}, write_strp(path, pairs, 2, 4).read_bytes()

    def attempt(rng):
        path.write_bytes(mutate_bytes(strp, rng) if rng.random() < 0.3 else damaged(ours, rng))
        ranking = profiles.read(path).tolist()
        assert len(set(ranking)) == len(ranking) and set(ranking) <= set(range(8))
        return "read"

    assert fuzz(attempt, 100, MEMORY).keys() == {"read", "refused"}


@pytest.mark.parametrize("field", ["version", "layers", "experts"])
@pytest.mark.parametrize("value", ["a\nb", 10**2000, True], ids=["lines", "long", "flag"])
def test_a_profiles_odd_value_is_not_quoted(field, value, profiles, tmp_path):
    (path := tmp_path / "profile").write_text(json.dumps(profiles.header() | {"ranking": [], field: value}))
    with pytest.raises(st.StrataError, match="expert profile: it is damaged; make one"):
        profiles.read(path)


@pytest.mark.parametrize("write", NO_SMALL_FILE)
def test_a_profile_that_is_no_small_file_is_not_read(write, profiles, tmp_path):
    write(path := tmp_path / "profile")
    with allocating_under(MEMORY), pytest.raises(st.StrataError, match=r"far too large|not a file"):
        profiles.read(path)


def test_damaged_tuning_files(key, caplog):
    sound = json.loads(table.as_text(key, RESULTS))

    def attempt(rng):
        key.path.write_bytes(damaged(sound, rng))
        caplog.clear()
        choosing.forget()
        for problem in RESULTS:
            with contextlib.suppress(st.StrataError):  # a path without a result has failed
                choice = choosing._choose(CPU, problem, False, False, PathRules(rng.choice(["auto", *PATHS])))
                assert choice.path in problem.bucket.paths
        if caplog.messages:
            assert_one_line(*caplog.messages)
            return "ignored"
        json.loads(table.as_text(key, table.stored(key)), parse_constant=pytest.fail)
        return "read"

    assert fuzz(attempt, 100, MEMORY).keys() == {"read", "ignored"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"error": 0.001', '"error": -Infinity'),
        ('"microseconds": 2.0', '"microseconds": "2"'),
        ('"rows": 96', '"rows": 1e300'),
        ('"rows": 96', '"rows": -96'),
        ('["Q4_0", "Q4_0"]', '"Q4_0"'),
        ('"tokens": 16, "rows": 64, "groups": 2, "warps": 4', '"tokens": 256, "rows": 256, "groups": 2, "warps": 1'),
        ('"driver": "', r'"driver": "a\nb'),
        ('"matvec"', r'"a\nb"'),
    ],
)
def test_a_tuning_file_with_an_absurd_value_is_ignored_in_one_line(old, new, key, caplog):
    key.path.write_text(table.as_text(key, RESULTS).replace(old, new))
    assert table.stored(key) == {}
    assert_one_line(*caplog.messages)


@pytest.mark.parametrize("write", NO_SMALL_FILE)
def test_a_tuning_file_that_is_no_small_file_is_set_aside(write, key, caplog):
    write(key.path)
    with allocating_under(MEMORY):
        assert table.stored(key) == {}
    table.add(key, RESULTS)
    assert (table.stored(key), len(caplog.messages)) == (RESULTS, 2)


def test_a_damaged_shipped_table_is_ignored(key, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(table, "SHIPPED", tmp_path)
    (tmp_path / f"{key.slug}.json").write_text("{")
    assert table.shipped(key) == {}
    assert "install the package again" in caplog.text


def test_damaged_records_of_checks(ledger_path):
    sound = json.loads(ledger_path.read_text())

    def attempt(rng):
        ledger_path.write_bytes(damaged(sound, rng))
        verdict = Ledger(CPU).get(CHECK)
        assert verdict is None or 0 <= verdict.error < math.inf
        return "known" if verdict else "unknown"

    assert fuzz(attempt, 100, MEMORY).keys() == {"known", "unknown"}


@pytest.mark.parametrize("error", ["-1", "NaN", "false", '"0"'])
def test_an_absurd_error_is_no_verdict(error, ledger_path):
    ledger_path.write_text(ledger_path.read_text().replace("1e-07", error))
    assert Ledger(CPU).get(CHECK) is None


def test_an_error_of_nan_is_kept_as_a_failure():
    Ledger(CPU).add({CHECK: Verdict(math.nan)})
    assert "differs from its reference" in Ledger(CPU).get(CHECK).fault


@pytest.mark.parametrize("write", NO_SMALL_FILE)
def test_a_record_of_checks_that_is_no_small_file_is_not_read(write, ledger_path):
    ledger_path.unlink()
    write(ledger_path)
    with allocating_under(MEMORY):
        assert Ledger(CPU).get(CHECK) is None


def test_a_pipe_is_no_place_for_a_trace(tmp_path):
    write_pipe(tmp_path / "pipe")
    with pytest.raises(st.StrataError, match="not a file"):
        Timeline(tmp_path / "pipe")
