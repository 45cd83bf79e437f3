"""Tiny Hugging Face checkpoints from a seed, with transformers as the oracle."""

import functools
import json
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

from strata_triton.modelfile.splits import SPLITS
from strata_triton.modelfile.vocabulary import tokenizer_keys

VOCABULARY = 331  # no multiple of a strip, and larger than the tokenizer
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CORPUS = "the quick brown fox jumps over the lazy dog, and then the other fox naps in the café for 12 hours"


def write_tokenizer(folder, architecture):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=architecture == "granitemoe")]
    if architecture == "qwen3moe":
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(SPLITS["qwen2"][0]), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE})
    )


@functools.cache
def vocabulary_keys(size=VOCABULARY):
    """The GGUF keys of the tiny Qwen tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), "qwen3moe")
        return tokenizer_keys(Path(folder), size)


def write_checkpoint(folder, architecture, **changes):
    """Save a model and return it. Its matrices are exact in float16, so an F16 conversion loses nothing."""
    sizes = {
        "vocab_size": VOCABULARY, "hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6,
        "num_key_value_heads": 2, "num_experts_per_tok": 2, "max_position_embeddings": 2048, "intermediate_size": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "bos_token_id": None, "eos_token_id": None,
    }  # fmt: skip
    if architecture == "granitemoe":
        particular = {
            "num_local_experts": 5, "tie_word_embeddings": True, "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2, "residual_multiplier": 0.7, "logits_scaling": 0.5,
        }  # fmt: skip
        config = transformers.GraniteMoeConfig(**sizes | particular | changes)
    else:
        particular = {"num_experts": 5, "moe_intermediate_size": 64, "head_dim": 32, "norm_topk_prob": True}
        config = transformers.Qwen3MoeConfig(**sizes | particular | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(1 + 0.2 * noise if weight.ndim == 1 else (noise / weight.shape[-1] ** 0.5).half())
    model.save_pretrained(folder)
    write_tokenizer(folder, architecture)
    return model
