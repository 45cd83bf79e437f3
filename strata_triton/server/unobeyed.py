"""Fields that other servers obey and this one cannot. A request that sets one is served, and the log says so once."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

_log = logging.getLogger(__name__)

# These ask for nothing while they are empty, zero or false.
_OFF_BY_DEFAULT = (
    *("grammar", "dry_multiplier", "xtc_probability", "mirostat", "dynatemp_range", "top_a", "min_keep", "n_indent"),
    *("samplers", "lora", "t_max_predict_ms", "post_sampling_probs", "return_tokens", "return_progress"),
    *("timings_per_token", "response_fields", "chat_template", "documents", "stop_token_ids", "bad_words"),
    *("min_tokens", "allowed_token_ids", "use_beam_search", "truncate_prompt_tokens", "include_stop_str_in_output"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "logits_processors"),
    *("prediction", "web_search_options", "max_tool_calls", "top_logprobs", "context_management", "mcp_servers"),
)
_NEUTRAL: dict[str, tuple[Any, ...]] = dict.fromkeys(_OFF_BY_DEFAULT, (0, "", [], {})) | {
    "typical_p": (1,),
    "tfs_z": (1,),
    "length_penalty": (1,),
    "top_n_sigma": (-1, 0),
    "repeat_last_n": (-1,),
    "id_slot": (-1,),
    "cache_prompt": (True,),
    "reasoning_format": ("auto", "deepseek"),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
}


class Unobeyed:
    def __init__(self) -> None:
        self._named: set[str] = set()

    def note(self, fields: Mapping[str, Any]) -> None:
        """Take the fields of a request that its route has not read."""
        for name in sorted(fields.keys() & _NEUTRAL.keys() - self._named):
            if fields[name] not in _NEUTRAL[name]:
                self._named.add(name)
                _log.warning("a request sets %r, which is not supported and is passed over", name)
