"""A checkpoint's tokenizer as GGUF keys."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gguf import TokenType

from ..support.errors import ModelFileError
from .checkpoint import read_json
from .splits import SPLITS, WHOLE_WORDS


def _split_name(pre_tokenizer: dict[str, Any], takes_whole_words: bool) -> str | None:
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    patterns = [step["pattern"].get("Regex") for step in steps if step["type"] == "Split"]
    if not any(step["type"] == "ByteLevel" for step in steps):
        return None
    if not patterns:
        return "refact"
    names = [name for name, known in SPLITS.items() if known == patterns]
    return min(names, key=lambda name: (name in WHOLE_WORDS) != takes_whole_words, default=None)


def tokenizer_keys(folder: Path, size: int) -> dict[str, Any]:
    try:
        return _tokenizer_keys(folder, size)
    except (KeyError, TypeError, AttributeError, UnicodeError) as error:
        raise ModelFileError(f"the tokenizer files in {folder} are damaged ({error!r}); download them again") from error


def _tokenizer_keys(folder: Path, size: int) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    tokenizer, options = read_json(path), read_json(folder / "tokenizer_config.json", required=False)
    split = _split_name(tokenizer["pre_tokenizer"] or {"type": None}, bool(tokenizer["model"].get("ignore_merges")))
    if split is None or "merges" not in tokenizer["model"]:
        raise ModelFileError(f"{path} is not supported; it must be byte-level BPE that splits as {', '.join(SPLITS)}")

    entries = {index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if max(entries, default=0) >= size:
        raise ModelFileError(f"{path} has more tokens than the model's {size}; use the model's own tokenizer")
    tokens, types = zip(*(entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)), strict=True)
    keys: dict[str, Any] = {
        "model": "gpt2",
        "pre": split,
        "tokens": list(tokens),
        "token_type": [int(kind) for kind in types],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]],
        "add_bos_token": bool(options.get("add_bos_token", False)),
    }
    keys |= _special_ids(folder, options, keys["tokens"])
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template := _chat_template(folder, options):
        keys["tokenizer.chat_template"] = template
    return keys


def _special_ids(folder: Path, options: dict[str, Any], tokens: list[str]) -> dict[str, int]:
    """The tokenizer's own choice comes first. A second end token, from either configuration, is the end of turn."""
    configs = [read_json(folder / name, required=False) for name in ("config.json", "generation_config.json")]
    found: dict[str, int] = {}
    for theirs, ours in (("bos", ["bos"]), ("pad", ["padding"]), ("eos", ["eos", "eot", "eom"])):
        named = options.get(f"{theirs}_token")
        named = named["content"] if isinstance(named, dict) else named
        ids = [tokens.index(named)] if named in tokens else []
        for config in configs:
            listed: Any = config.get(f"{theirs}_token_id")
            ids += [i for i in (listed if isinstance(listed, list) else [listed]) if i in range(len(tokens))]
        found |= {f"{role}_token_id": index for role, index in zip(ours, dict.fromkeys(ids), strict=False)}
    return found


def _chat_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    template = options.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template
