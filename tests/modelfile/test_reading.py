import contextlib
import io
import os
import struct
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import strata_triton as st
from strata_triton.modelfile import open_model, reading
from strata_triton.modelfile.header import parse_header
from strata_triton.modelfile.reading import OpenFile
from tests.support.files import Contents


def assert_holds(file, contents):
    assert file.tensors.keys() == contents.tensors.keys()
    for name, expected in contents.tensors.items():
        assert (file.tensors[name].shape, file.tensors[name].data.tobytes()) == (expected.shape, expected.tobytes())
    for key, expected in contents.keys.items():
        assert np.array_equal(file.metadata.values[key], expected)


def refusal(path, message):
    with pytest.raises(st.StrataError, match=message) as caught:
        st.load(path, device="cpu")
    assert str(path) in str(caught.value)


def text(raw):
    return struct.pack("<Q", len(raw)) + raw


def start(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.fixture
def shards(contents, tmp_path):
    contents.write(tmp_path / "m.gguf", per_shard=10)
    return sorted(tmp_path.glob("m-*-of-00003.gguf"))


@pytest.mark.parametrize("alignment", [None, 1, 24, 4096])
def test_any_alignment(alignment, tiny, contents, tmp_path):
    path = contents.write(tmp_path / "m.gguf", alignment)
    assert_holds(open_model(path), contents)
    with st.load(path) as moved, st.load(tiny.gguf) as original:
        assert moved.logits([1, 2, 3]).equal(original.logits([1, 2, 3]))


def test_shards_open_from_any_of_them_or_their_folder(shards, contents, tmp_path):
    (tmp_path / "mmproj-F16.gguf").touch()
    for name in [*shards, tmp_path]:
        assert open_model(name).paths == shards
        assert_holds(open_model(str(name)), contents)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_shard(lost, shards, tmp_path):
    shards[lost].unlink()
    refusal(shards[1], f"missing shard {shards[lost].name}")
    refusal(tmp_path, f"missing shard {shards[lost].name}")


def test_renamed_and_swapped_shards(shards, tmp_path):
    alone = tmp_path / "alone.gguf"
    alone.write_bytes(shards[0].read_bytes())
    refusal(alone, "one shard of 3")
    shards[2].write_bytes(shards[1].read_bytes())
    refusal(shards[2], "not shard 3")


def test_shards_joined_with_cat(shards, tmp_path):
    joined = b"".join(shard.read_bytes() for shard in shards)
    for path in (tmp_path / "joined.gguf", shards[0]):
        path.write_bytes(joined)
        refusal(path, "joined with cat")


def test_a_joined_file_whose_first_shard_has_no_tensors(tiny, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(start(0, 0) + tiny.gguf.read_bytes())
    refusal(path, "joined with cat")


@pytest.mark.parametrize("kept", [2, 10, 30, 500, 9000, 100_000, -40])
def test_a_truncated_file(kept, tiny, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(tiny.gguf.read_bytes()[:kept])
    refusal(path, "is truncated")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"),
        (struct.pack("<Q", 2) + b'{"a":1}', "strata-triton convert"),
        (b"PK\x03\x04", "not a GGUF"),
        (start(0, 0, version=1), "version 1"),
        (start(0, 0, version=3 << 24), "big-endian"),
        (start(1 << 60, 0), "absurd count"),
        (start(0, 1 << 60), "absurd count"),
        (start(0, 1) + struct.pack("<Q", 1 << 40) + bytes(9), "absurd count"),
        (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40), "absurd count"),
        (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 12, 1 << 22), "truncated or damaged"),
        (start(0, 1) + text(b"k") + struct.pack("<IIQQ", 9, 8, 1, 1 << 63), "absurd count"),
        (start(0, 1) + text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nests arrays"),
        (start(0, 1) + text(b"k") + struct.pack("<II", 77, 0), "unknown type 77"),
        (start(0, 2) + (text(b"k") + struct.pack("<II", 4, 0)) * 2, "'k' appears twice"),
        (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is 0"),
        (start(1, 0) + tensor(b"blk.0.odd", [32], kind=200), "'blk.0.odd' has the unknown ggml type 200"),
        (start(1, 0) + tensor(b"t", [1] * 9), "9 dimensions"),
        (start(1, 0) + tensor(b"t", [1 << 32, 1 << 32]), "absurd shape"),
        (start(1, 0) + tensor(b"t", [33], kind=8), "not whole Q8_0 blocks"),
        (start(2, 0) + tensor(b"a", [16]) + tensor(b"b", [16], offset=32) + bytes(200), "overlap"),
        (start(2, 0) + tensor(b"a", [8]) + tensor(b"a", [8], offset=32) + bytes(200), "'a' appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_without_allocating_for_it(data, message, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(data)
    tracemalloc.start()
    try:
        refusal(path, message)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_changed_header_bytes_raise_only_our_error(tiny):
    rng, original, refused = np.random.default_rng(0), tiny.gguf.read_bytes(), 0
    header_bytes = gguf.GGUFReader(tiny.gguf).data_offset
    for _ in range(300):
        data = bytearray(original)
        data[rng.integers(header_bytes)] = rng.integers(256)
        refused += 1
        with contextlib.suppress(st.StrataError):
            parse_header(bytes(data), tiny.gguf)
            refused -= 1
    assert 50 < refused < 300


def test_paths_that_are_no_model(tiny, tmp_path):
    refusal(tmp_path / "absent.gguf", "does not exist")
    refusal(tmp_path, r"no \.gguf file")
    refusal(tiny.checkpoint, "strata-triton convert")
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).touch()
    refusal(tmp_path, r"several models.*a\.gguf, b\.gguf")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.gguf")
        refusal(tmp_path / "pipe.gguf", "not a regular file")


def test_a_large_vocabulary_is_read_in_under_a_second(tmp_path):
    tokens = [f"Ġtoken{index}" for index in range(248_000)]
    keys = {"general.architecture": "any", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": tokens}
    path = Contents(keys, {}).write(tmp_path / "m.gguf")
    began = time.thread_time()  # unlike the clock, it ignores other load
    file = open_model(path)
    assert time.thread_time() - began < 1
    assert file.metadata.texts("tokenizer.ggml.merges") == tokens


def test_without_preadv_reads_do_not_wait_for_each_other(tmp_path, monkeypatch):
    """As on Windows. No read can end until all four have begun."""
    (path := tmp_path / "bytes").write_bytes(bytes(range(256)))
    file, all_reading = OpenFile(path), threading.Barrier(4)

    class Meeting(io.FileIO):
        def readinto(self, buffer):
            all_reading.wait(timeout=10)
            return super().readinto(buffer)

    def read(offset):
        file.read_into(offset, [memoryview(buffer := bytearray(3))])
        return bytes(buffer)

    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.setattr(reading, "io", SimpleNamespace(FileIO=Meeting))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(0, 80, 10))) == [bytes(range(at, at + 3)) for at in range(0, 80, 10)]
    assert file._idle.qsize() == 4, "the second four reads take the first four's handles"


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="Windows keeps an open file's name")
def test_without_preadv_another_file_of_the_name_is_not_read(tmp_path, monkeypatch):
    (path := tmp_path / "bytes").write_bytes(b"old")
    file = OpenFile(path)
    (tmp_path / "new").write_bytes(b"new")
    (tmp_path / "new").replace(path)
    monkeypatch.delattr(os, "preadv")
    with pytest.raises(st.StrataError, match="has been replaced"):
        file.read_into(0, [memoryview(bytearray(3))])
