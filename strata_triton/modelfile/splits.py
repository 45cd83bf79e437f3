"""How each `tokenizer.ggml.pre` cuts text into words before BPE. The patterns are the models' own."""

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
_ASCII_SIGNS = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""

SPLITS = {
    "qwen2": [_CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES],
    "qwen35": [_CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES],
    "refact": [r"\p{N}", r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"],
    "gpt-4o": [_CASED_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES],
    "glm4": [_CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters and kana
        _ASCII_SIGNS + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ],
}
_ALIASES = {
    "qwen2": ("deepseek-r1-qwen", "megrez", "kormo", "f2llmv2", "domyn-edge"),
    "gpt-4o": ("minimax-m2", "inkling2", "llama4", "kanana2", "talkie"),
    "glm4": ("glm5", "chatglm-bpe"),
    "deepseek-v3": ("joyai-llm", "hunyuan-dense", "hy_v4"),
}
SPLITS |= {alias: SPLITS[name] for name, aliases in _ALIASES.items() for alias in aliases}

# These take a word that is in the vocabulary as it is, whatever the merges would make of it.
WHOLE_WORDS = frozenset({"glm4", "glm5", "inkling2"})
