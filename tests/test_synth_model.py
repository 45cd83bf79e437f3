"""The benchmark models of the families other than Qwen's. `gguf` reads and decodes what the script writes."""

import gguf
import numpy as np
import pytest

from perf import synth_model

REAL_GIB = {"inkling-mini": (16.4, 0.05), "gemma4-26b": (16, 0.5), "glm-flash": (17, 0.5), "gpt-oss-120b": (59, 0.5)}


@pytest.mark.parametrize("name", REAL_GIB)
def test_a_model_has_the_real_files_size(name):
    spec, (gib, rounding) = synth_model.MODELS[name], REAL_GIB[name]
    assert abs(sum(tensor.size for tensor in synth_model.tensors(spec, spec.layers, False)) / 2**30 - gib) < rounding


def keys_of(name, layers):
    spec = synth_model.MODELS[name]._replace(first_special=300)
    return {
        key.removeprefix(f"{spec.arch}."): value for key, value in synth_model.metadata(spec, layers, False).items()
    }


@pytest.mark.parametrize("name", ["inkling-mini", "gemma4-26b"])
@pytest.mark.parametrize(("layers", "full"), [(4, [2]), (5, [2]), (7, [5]), (24, [5, 11, 17, 23])])
def test_a_cut_has_layers_with_a_window_and_without(name, layers, full):
    windows = keys_of(name, layers)["attention.sliding_window_pattern"]
    assert (len(windows), np.flatnonzero(~windows).tolist()) == (layers, full)


@pytest.mark.parametrize(("layers", "block", "loop"), [(4, 1, (1, 3)), (9, 2, (2, 6)), (24, 6, (6, 18))])
def test_a_cut_of_inkling_loops_over_two_whole_blocks(layers, block, loop):
    keys, tensors = (
        keys_of("inkling-mini", layers),
        synth_model.tensors(synth_model.MODELS["inkling-mini"], layers, False),
    )
    assert (keys["attn_res.block_size"], (keys["loop.start"], keys["loop.end"])) == (block, loop)
    assert [int(tensor.name.split(".")[1]) for tensor in tensors if "loop_msg" in tensor.name] == list(range(*loop))


@pytest.mark.parametrize("name", REAL_GIB)
def test_the_weights_have_the_sizes_that_they_are_meant_to(name, tmp_path):
    spec = synth_model.MODELS[name]._replace(width=256, vocab=2048, first_special=300)
    spec = spec._replace(attention=(2, 1, spec.attention[2]), moe=(4, 2, 64))
    meant = {tensor.name: tensor for tensor in synth_model.write(tmp_path / "m.gguf", spec, 4)}
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert {name: values.shape for name, values in found.items()} == {t.name: t.shape for t in meant.values()}
    for tensor in meant.values():
        if (values := found[tensor.name]).size >= 1 << 14:
            assert values.std() == pytest.approx(tensor.std, rel=0.08), tensor.name

    rows = found["token_embd.weight"] / meant["token_embd.weight"].std
    shared, topic = spec.mix
    assert np.mean(rows[:1024] * rows[1024:]) == pytest.approx(shared + topic, abs=0.1)  # tokens of one topic
    assert np.mean(rows[:512] * rows[512:1024]) == pytest.approx(shared, abs=0.1)
