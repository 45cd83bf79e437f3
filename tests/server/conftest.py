import contextlib
import functools

import pytest

from strata_triton.runtime.prefix_cache import PrefixCache
from tests.support.serving import serving


@pytest.fixture(scope="session")
def servers(talkers):
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda form: stack.enter_context(serving(talkers(form))))


@pytest.fixture
def served(servers):
    """Its template opens no thinking."""
    return servers("granite")


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that reaches an engine, in order."""
    seen, start = [], PrefixCache.start
    monkeypatch.setattr(
        PrefixCache, "start", lambda self, ids, *rest: seen.append(ids.tolist()) or start(self, ids, *rest)
    )
    return seen
