import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from strata_triton.kernels import startup
from strata_triton.models.layers.ngrams import NgramHasher, NgramSizes
from tests.support.blocks import relative_error
from tests.support.checkpoints import VOCABULARY
from tests.support.files import Contents
from tests.support.hybrids import HYBRIDS, NGRAM_END
from tests.support.internals import plan_of, prefill_then_decode, runner_of

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
IDS[5] = IDS[20] = IDS[21] = NGRAM_END  # one of them ends a chunk
TOLERANCE = 5e-5


@pytest.fixture(params=HYBRIDS)
def hybrid(request, tiny_models):
    return tiny_models(request.param)


@pytest.fixture
def flash(tiny_models):
    return tiny_models("qwen4exp")


def expected_logits(tiny, length):
    return tiny.reference(torch.tensor([IDS[:length]])).logits[0]


def exact_error(path, tiny, length=60, **options):
    with st.load(path, precision="exact", **{"device": "cpu"} | options) as llm:
        return (llm.logits(IDS[:length]) - expected_logits(tiny, length)).abs().max()


def test_exact_chunks_short_prefills_and_steps_match_transformers(hybrid, device):
    """Sparse attention starts in the second chunk."""
    expected = expected_logits(hybrid, 32)
    with st.load(hybrid.gguf, device=str(device), precision="exact", prefill=14, context=64) as llm:
        assert (prefill_then_decode(llm, IDS[:32], 1) - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize("prefill", [1, 2, 8, 9, 21, 64, 150])
def test_any_chunk_size_matches_transformers(prefill, hybrid):
    assert exact_error(hybrid.gguf, hybrid, 150, prefill=prefill, device="auto") < TOLERANCE


@pytest.mark.parametrize(("kv", "tolerance"), [("f16", 3e-3), ("int8", 1e-2)])
def test_fast_logits_and_steps_are_close(kv, tolerance, hybrid):
    expected = expected_logits(hybrid, 100)
    with st.load(hybrid.gguf, kv=kv) as llm:
        found = prefill_then_decode(llm, IDS[:100], 30)
    errors = [relative_error(*rows) for rows in zip(found, expected, strict=True)]
    # A near-tie among experts or blocks may flip, which moves single rows far more.
    assert np.median(errors[:70]) < tolerance and np.median(errors[70:]) < tolerance


def test_an_8_bit_cache_takes_about_half_the_memory(tiny):
    def cache_bytes(kv):
        with st.load(tiny.gguf, kv=kv, context=1000) as llm:
            return runner_of(llm).kv_cache.page(0).nbytes

    assert (cache_bytes("f16"), cache_bytes("int8")) == (256 * 2 * 2 * 2 * 64, 256 * 2 * 2 * 2 * 34)


def test_the_plan_is_linear_in_the_context(flash):
    def planned(context):
        with st.load(flash.gguf, context=context, prefill=64) as llm:
            return plan_of(llm).cache_bytes + plan_of(llm).buffer_bytes

    first, second, third = map(planned, (2048, 4096, 6144))
    assert third - second == second - first > 0


def test_the_other_form_of_every_tensor(hybrid, tmp_path):
    contents = Contents.read(hybrid.gguf)
    merges = {
        "blk.0.attn_qkv_gate": "attn_qkv attn_gate", "blk.0.ssm_beta_alpha": "ssm_beta ssm_alpha",
        "blk.1.attn_qkv": "attn_q attn_k attn_v", "blk.0.hc_attn_down_inject": "hc_attn_down hc_attn_inject",
        "blk.1.hc_ffn_down_inject": "hc_ffn_down hc_ffn_inject",
    }  # fmt: skip
    for merged, parts in merges.items():
        names = [f"{merged[:6]}{part}.weight" for part in parts.split()]
        if names[0] in contents.tensors:
            contents.tensors[f"{merged}.weight"] = np.concatenate([contents.tensors.pop(name) for name in names])
    gate, up = np.split(contents.tensors.pop("blk.0.ffn_gate_up_exps.weight"), 2, axis=1)
    contents.tensors |= {"blk.0.ffn_gate_exps.weight": gate.copy(), "blk.0.ffn_up_exps.weight": up.copy()}
    contents.tensors["blk.0.ffn_gate_inp_shexp.weight"] = contents.tensors["blk.0.ffn_gate_inp_shexp.weight"][0]
    assert exact_error(contents.write(tmp_path / "m.gguf"), hybrid, device="auto") < TOLERANCE


def test_an_mtp_block_and_a_list_of_recurrent_layers(hybrid, tmp_path):
    contents = Contents.read(hybrid.gguf)
    changes = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    changes |= {"full_attention_interval": 1, "attention.compress_ratios": [0, 3, 3]}
    contents.keys |= {f"{contents.keys['general.architecture']}.{key}": value for key, value in changes.items()}
    last = {name: data for name, data in contents.tensors.items() if name.startswith("blk.1.")}
    contents.tensors |= {name.replace("blk.1.", "blk.2."): data for name, data in last.items()}
    contents.tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)
    assert exact_error(contents.write(tmp_path / "m.gguf"), hybrid) < TOLERANCE


def test_a_scaled_ngram_table_in_a_shard_of_its_own(flash, tmp_path):
    contents = Contents.read(flash.gguf)
    contents.tensors["per_layer_token_embd.scale"] = np.float32([0.25])
    contents.tensors["per_layer_token_embd.weight"] = 4 * contents.tensors.pop("per_layer_token_embd.weight")
    contents.write(tmp_path / "m.gguf", per_shard=len(contents.tensors) - 1)
    assert exact_error(tmp_path / "m-00001-of-00002.gguf", flash) < TOLERANCE


def test_a_step_reads_the_same_ngram_rows_as_a_prompt():
    multipliers = [2**63 + 12345, 23703573157769, 2**64 - 59]  # two of them overflow
    hasher = NgramHasher(NgramSizes(1, multipliers, [97, 101, 103, 107], [0, 97, 198, 301], NGRAM_END, 8, 4))
    ids = np.array(IDS, np.int32)
    steps = [hasher.rows(ids, position, position + 1) for position in range(len(ids))]
    assert np.array_equal(np.concatenate(steps), hasher.rows(ids, 0, len(ids)))


def test_the_tables_stay_in_the_file(flash, triton_device, monkeypatch):
    uploaded, upload = [], devices.upload
    monkeypatch.setattr(startup, "prepare", lambda *_: None)  # its checks upload matrices of the same shapes
    monkeypatch.setattr(
        devices, "upload", lambda array, device: uploaded.append(array.shape[1]) or upload(array, device)
    )
    st.load(flash.gguf, device=str(triton_device)).close()
    rows = len(Contents.read(flash.gguf).tensors["per_layer_token_embd.weight"])
    assert uploaded.count(VOCABULARY) == 1 and rows not in uploaded  # the one is the output layer


def test_an_indexer_without_a_ratio_is_dense_with_a_warning(flash, tmp_path, caplog):
    contents = Contents.read(flash.gguf)
    contents.keys["qwen4exp.attention.compress_ratios"] = [0, 0]
    path = contents.write(tmp_path / "m.gguf")
    assert exact_error(path, flash, 23) < TOLERANCE < 0.01 < exact_error(path, flash, 60)
    assert "compress ratio of 0" in caplog.text


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("prism.hadamard.block", 32, "prism.hadamard.block"),
        ("block_count", 2_000_000_000, "block_count is 2000000000"),
        ("nextn_predict_layers", 2, "nextn_predict_layers is 2"),
        ("attention.recurrent_layers", [True], "not 2 integers"),
        ("attention.compress_ratios", [0, -1], "compress_ratios"),
        ("attention.indexer.top_k", 2, "top_k is 2"),
        ("attention.indexer.key_length", 8, "key_length is 8"),
        ("ssm.inner_size", 5, "do not fit together"),
        ("hyper_connection.low_rank", 9, r"hc_attn_down\.weight' is \[8, 192\]"),
        ("ple.layers", [2], "ple.layers"),
        ("ple.layers", [0, 1], "in one layer"),
        ("ple.layers", None, "not supported"),
        ("ple.head_vocab_sizes", [53, 59, 61, 0], "head_vocab_sizes"),
        ("ple.head_offsets", [0, 53, 112, 2**40], "per_layer_token_embd.weight"),
        ("ple.layer_multipliers", [3, 5], "not 3 integers"),
    ],
)
def test_a_wrong_key_is_named(key, value, message, flash, tmp_path):
    contents = Contents.read(flash.gguf)
    contents.keys[f"qwen4exp.{key}"] = value
    contents.keys = {name: kept for name, kept in contents.keys.items() if kept is not None}
    with pytest.raises(st.StrataError, match=rf"m\.gguf: .*{message}"):
        st.load(contents.write(tmp_path / "m.gguf"))
