"""Load a model for a command, and say what the load has chosen."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from ..api import Model
from ..options import LoadOptions, Sampling

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def loaded(model: str, options: LoadOptions, sampling: Sampling | None = None, learns: bool = True) -> Iterator[Model]:
    """A command without `sampling` flags shows none."""
    with Model(model, options, learns) as llm:
        llm.compile_now()
        for topic, text in llm.info.lines(sampling).items():
            if sampling or topic != "sampling":
                _log.info("%-10s%s", topic, text)
        yield llm
