"""Whatever a header holds, its readers give a result or an error of one line, in bounded memory."""

import contextlib
import io
import json
import struct
from dataclasses import replace

import numpy as np
import pytest

import strata_triton as st
from strata_triton.cli.inspect import inspect
from strata_triton.modelfile import header as parser
from strata_triton.modelfile import open_model
from strata_triton.options import LoadOptions
from strata_triton.tools.autotune import layers_of
from strata_triton.tools.plan_report import plan_report
from tests.support.fuzzing import (
    ODD_NUMBERS,
    ODD_TEXTS,
    allocating_under,
    assert_one_line,
    fuzz,
    mutate_bytes,
    mutate_value,
)
from tests.support.headers import RawHeader, text

MODELS = {name: RawHeader.of(name) for name in ("qwen3-30b", "qwen36", "flash-next")}
PLAIN = MODELS["qwen3-30b"]
ODD_LISTS = [[], ["a"] * 200, [[["a"]]], np.int32([]), np.int32([-1] * 5), np.uint64([2**64 - 1] * 3), np.float32([1])]
ODD_VALUES = [*ODD_NUMBERS, *ODD_TEXTS, *ODD_LISTS, True]
ODD_INTEGERS = [number for number in ODD_NUMBERS if type(number) is int]
LONG = "long\n" * 10_000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def plan(path):
    return plan_report(open_model(path), LoadOptions(device="cpu"))


def refusal(use, path, message):
    with pytest.raises(st.StrataError, match=message) as caught:
        use(path)
    assert_one_line(str(caught.value))
    assert str(path) in str(caught.value)


def with_key(header, key, value):
    return replace(header, keys=header.keys | {key: value})


def damaged(header, rng):
    if rng.random() < 0.6:
        key = rng.choice([*header.keys, "general.alignment", "split.count"])
        return with_key(header, key, rng.choice([mutate_value(header.keys.get(key), rng, ODD_TEXTS), *ODD_VALUES]))
    name = rng.choice(list(header.tensors))
    tensors = {other: described for other, described in header.tensors.items() if other != name}
    described = list(header.tensors[name])
    described[rng.randrange(len(described))] = rng.choice([*ODD_INTEGERS, *range(43)])
    return replace(header, tensors=tensors | {rng.choice([name] * 9 + ODD_TEXTS): described})


def test_damaged_bytes(path):
    short = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.token_type": np.int32([1, 1]), "deep": [["a"], ["b"]]}
    sound = replace(PLAIN, keys=PLAIN.keys | short).encode()

    def attempt(rng):
        file = open_model(PLAIN.write(path, mutate_bytes(sound, rng)))
        assert sum(tensor.data.size for tensor in file.tensors.values()) <= path.stat().st_size
        return "read"

    assert fuzz(attempt, 80, memory=4 << 20).keys() == {"read", "refused"}


@pytest.mark.parametrize("name", MODELS)
def test_damaged_values_in_inspect_and_plan(name, path):
    def attempt(rng):
        damaged(MODELS[name], rng).write(path)
        with contextlib.suppress(st.StrataError):
            assert all(rows and columns for _, rows, columns in layers_of(open_model(path))[0])
        if rng.random() < 0.2:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                inspect(str(path), as_json=True)
            assert json.loads(printed.getvalue(), parse_constant=pytest.fail)["files"] == [str(path)]
        assert 0 < plan(path)["vram_bytes"] < 1 << 32
        return "planned"

    assert plan(MODELS[name].write(path))["experts"] >= 8
    assert fuzz(attempt, 10, memory=4 << 20)["refused"]


def test_damaged_values_in_load(path):
    def attempt(rng):
        with st.load(damaged(PLAIN, rng).write(path), device="cpu", context=16) as llm:
            assert llm.tokenizer.decode(llm.tokenizer.encode("")) == ""
        return "loaded"

    st.load(PLAIN.write(path), device="cpu", context=16).close()  # its imports are not to be counted
    assert fuzz(attempt, 8, memory=8 << 20).keys() == {"loaded", "refused"}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", LONG, "architecture 'long.*not supported; use one of"),
        ("general.alignment", LONG, "alignment is 'long.*download it again"),
        ("general.alignment", np.int32([1] * 100), "alignment is array.*download it again"),
        ("qwen3moe.rope.scaling.type", LONG, "use a build with 'yarn', 'linear' or no scaling"),
        ("prism.hadamard.\x1b[2J\n", 1, r"hadamard.\\x1b\[2J\\n"),
        ("qwen3moe.rope.freq_base", 1e300, "within float32's range"),
        ("qwen3moe.attention.layer_norm_rms_epsilon", 1e-300, "within float32's range"),
    ],
    ids=["long text", "long alignment", "listed alignment", "long scaling", "control codes", "overflow", "underflow"],
)
def test_an_odd_value_is_refused_in_one_line(key, value, message, path):
    refusal(plan, with_key(PLAIN, key, value).write(path), message)


@pytest.mark.parametrize(
    ("described", "message"),
    [([200, 0, 32], "unknown ggml type"), ([0, 1 << 40, 32], "is cut off"), ([0, 0, 32], "overlap")],
)
def test_a_long_tensor_name_is_shortened(described, message, path):
    refusal(open_model, replace(PLAIN, tensors=PLAIN.tensors | {LONG: described}).write(path), message)


@pytest.mark.parametrize("value", [np.zeros(1 << 16, np.uint8), ["a" * 4096] * 16], ids=["numbers", "strings"])
def test_a_header_cannot_have_a_whole_large_file_copied(value, path, monkeypatch):
    monkeypatch.setattr(parser, "_LARGEST_HEADER", 1 << 20)
    RawHeader({str(key): value for key in range(64)}, {}, 0).write(path)
    with allocating_under(2 << 20):
        refusal(open_model, path, "claims more than 1 MiB")


def test_millions_of_empty_arrays_in_a_stretch_of_zeros(path):
    start = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + text("k") + struct.pack("<IIQ", 9, 9, 1 << 22)
    with allocating_under(1 << 20):
        refusal(open_model, RawHeader({}, {}, 1 << 26).write(path, start), "absurd count")


def test_thousands_of_mtp_blocks(path):
    hybrid = MODELS["qwen36"]
    keys = hybrid.keys | {"qwen35moe.block_count": 1104, "qwen35moe.nextn_predict_layers": 1100}
    padding = {f"blk.{4 + index}.empty": [0, 0, 0] for index in range(1100)}
    refusal(plan, replace(hybrid, keys=keys, tensors=hybrid.tensors | padding).write(path), "block_count is 1104")


@pytest.mark.parametrize("shape", [(0, 256, 64), (4, 0, 64), (4, 256, 0)])
def test_empty_experts_are_not_tuned(shape, path):
    experts, width, inner = shape
    shapes = {"gate": (experts, inner, width), "up": (experts, inner, width), "down": shape}
    tensors = {f"blk.0.ffn_{part}_exps.weight": [0, 0, *shape] for part, shape in shapes.items()}
    refusal(lambda path: layers_of(open_model(path)), replace(PLAIN, tensors=tensors).write(path), "is empty")
