"""Tiny models of every family and form from a seed, with transformers as the oracle.

`write_family(name, path)` writes one of `FORMS` and returns its model. The `tiny_models` fixture takes the same names.
"""

from tests.support.families import rewriting
from tests.support.families.architectures import (
    LINEAR,
    WINDOW,
    YARN,
    deepseek2,
    gemma4,
    glm4moe,
    gpt_oss,
    hybrid,
    inkling2_loop,
    minimax_m2,
    qwen3moe,
    qwen3next,
)
from tests.support.families.rewriting import with_keys

__all__ = ["FAMILIES", "FORMS", "WINDOW", "write_family"]

_V3 = {
    "kind": "DeepseekV3", "scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}, "n_routed_experts": 12,
    "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5, "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
}  # fmt: skip
_V2_LITE = {"kind": "DeepseekV2", "q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False}
_SMALL_INKLING = {"pattern": "WWF", "block": 1, "loop": (1, 3), "passes": 2}
_UNTYPED = {"rope.scaling.type": None}

# The usual form of each family has the architecture's name.
FAMILIES = ("inkling2_loop", "qwen35", "gemma4", "gpt-oss", "qwen3next", "glm4moe", "deepseek2", "minimax-m2")
FORMS = {
    "inkling2_loop": inkling2_loop,
    "inkling2_loop-small": lambda: inkling2_loop(**_SMALL_INKLING),
    "inkling2_loop-nvfp4": lambda: inkling2_loop(**_SMALL_INKLING, expert_types=["Q8_0", "NVFP4", "Q8_0*"]),
    "inkling2_loop-unlike-heads": lambda: inkling2_loop(
        **_SMALL_INKLING | {"pattern": "FFW"}, num_attention_heads=4, num_key_value_heads=1, head_dim=64
    ),
    "qwen35": lambda: hybrid("qwen35"),
    "qwen35-merged-tied": lambda: rewriting.merged(hybrid("qwen35", tie_word_embeddings=True)),
    "qwen35-yarn": lambda: hybrid("qwen35", YARN),
    "gemma4": gemma4,
    "gpt-oss": gpt_oss,
    "gpt-oss-truncated": lambda: gpt_oss(truncate=True),
    "gpt-oss-no-truncate-key": lambda: with_keys(gpt_oss(), {"rope.scaling.yarn_truncate": None}),
    "gpt-oss-mxfp4": lambda: gpt_oss(expert_type="MXFP4"),
    "gpt-oss-scaled": lambda: rewriting.scaled(gpt_oss()),
    "qwen3next": qwen3next,
    "qwen3next-ssm-in": lambda: qwen3next(ssm_in=True),
    "qwen3next-yarn": lambda: qwen3next(YARN),
    "glm4moe": lambda: glm4moe(mtp=True),
    "glm4moe-head-norms": lambda: glm4moe(head_norms=True, norm_topk_prob=False, first_k_dense_replace=2),
    "glm4moe-no-gating-key": lambda: with_keys(
        glm4moe(routed_scaling_factor=1.0), {"expert_gating_func": None, "expert_weights_scale": None}
    ),
    "glm4moe-yarn": lambda: glm4moe(YARN),
    "deepseek2": deepseek2,
    "deepseek2-v3": lambda: deepseek2(**_V3),
    "deepseek2-v3-attn-kv-b": lambda: deepseek2(**_V3, attn_kv_b=True),
    "deepseek2-v2-lite": lambda: deepseek2(**_V2_LITE),
    "deepseek2-linear": lambda: deepseek2(scaling=LINEAR),
    "deepseek2-scaled": lambda: rewriting.scaled(deepseek2()),
    "minimax-m2": minimax_m2,
    "minimax-m2-linear": lambda: minimax_m2(LINEAR),
    "qwen3moe-yarn": lambda: qwen3moe(YARN),
    "qwen3moe-yarn-tuned": lambda: qwen3moe(YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.3}),
    "qwen3moe-linear": lambda: qwen3moe(LINEAR),
    "qwen3moe-factor-alone": lambda: with_keys(qwen3moe(LINEAR), _UNTYPED),
    "qwen3moe-legacy-factor": lambda: with_keys(
        qwen3moe(LINEAR), _UNTYPED | {"rope.scaling.factor": None, "rope.scale_linear": LINEAR["factor"]}
    ),
    "qwen3moe-scaled": lambda: rewriting.scaled(qwen3moe()),
    "qwen35moe-yarn": lambda: hybrid("qwen35moe", YARN),
    "qwen35moe-scaled": lambda: rewriting.scaled(hybrid("qwen35moe")),
    "qwen35moe-ollama": lambda: rewriting.as_ollama_writes(hybrid("qwen35moe")),
    "qwen35moe-ollama-grouped": lambda: with_keys(
        rewriting.as_ollama_writes(hybrid("qwen35moe", reordered=False)), {"ssm.v_head_reordered": False}
    ),
    "qwen35moe-ollama-blob": lambda: rewriting.with_vision_and_mtp_inside(
        rewriting.as_ollama_writes(hybrid("qwen35moe"))
    ),
    "qwen4exp-yarn": lambda: hybrid("qwen4exp", YARN),
    "qwen4exp-fp8": lambda: rewriting.with_fp8_ngram_table(hybrid("qwen4exp")),
}


def write_family(name, path):
    """Write the form's GGUF file, and return the model of transformers that it holds."""
    model, contents = FORMS[name]()
    contents.write(path)
    return model
