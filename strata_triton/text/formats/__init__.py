"""The formats in which models reply, one file for each. A model's template tells which it has."""

from __future__ import annotations

from .base import ReplyFormat
from .deepseek import DeepSeek
from .gemma import Gemma
from .glm import Glm
from .harmony import Harmony
from .inkling import Inkling
from .minimax import MiniMax
from .qwen import Granite, QwenJson, QwenXml

FORMATS: tuple[type[ReplyFormat], ...] = (Harmony, Inkling, Gemma, MiniMax, DeepSeek, Glm, QwenXml, Granite, QwenJson)

# For text whose template is unknown. The last reads whatever the others do not claim.
READERS_IN_TEXT = (Gemma.reader, MiniMax.reader, DeepSeek.reader, Glm.reader, QwenJson.reader)


def format_of(template: str) -> ReplyFormat:
    return next(kind for kind in FORMATS if kind.marker in template)(template)
