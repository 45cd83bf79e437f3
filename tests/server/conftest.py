import contextlib
import functools

import pytest

from strata_triton.runtime.engine import Engine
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
    seen, resume = [], Engine.resume
    monkeypatch.setattr(Engine, "resume", lambda self, ids, *rest: seen.append(ids) or resume(self, ids, *rest))
    return seen
