"""A made-up tokenizer of any size, the same in kind for every family."""

from __future__ import annotations

import itertools
import string
from typing import Any

import numpy as np

from .spec import Spec


def vocabulary(s: Spec, size: int) -> dict[str, Any]:
    """Byte-level BPE: the 256 bytes, then pairs and triples of letters, then the special tokens."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in (*visible, *range(256, 512 - len(visible)))]
    letters = "\u0120" + string.ascii_letters + string.digits
    words = ("".join(w) for n in (2, 3) for w in itertools.product(letters, repeat=n))
    tokens += itertools.islice(words, s.first_special - 256)
    merges = [f"{w[:-1]} {w[-1]}" for w in tokens[256:]]
    tokens += ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    types = np.repeat(np.int32([1, 3, 5]), [s.first_special, 3, size - len(tokens)])
    tokens += [f"[PAD{i}]" for i in range(len(tokens), size)]
    keys = {"model": "gpt2", "pre": "qwen35" if s.gdn_heads else "qwen2", "tokens": tokens, "token_type": types,
            "merges": merges, "eos_token_id": s.first_special + 2, "bos_token_id": s.first_special,
            "padding_token_id": s.first_special, "add_bos_token": False}  # fmt: skip
    chat = ("{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}")  # fmt: skip
    return {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {"tokenizer.chat_template": chat}
