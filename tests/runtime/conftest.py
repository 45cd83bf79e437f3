import functools

import pytest

from perf import synth_model
from strata_triton.models import read_model
from strata_triton.options import LoadOptions
from strata_triton.runtime.planner.needs import Needs
from tests.support.files import write_hollow


@pytest.fixture(scope="session")
def hollow(tmp_path_factory):
    @functools.cache
    def build(name, layers=None):
        spec = synth_model.MODELS[name]
        return write_hollow(tmp_path_factory.mktemp("hollow") / "model.gguf", spec, layers or spec.layers)

    return build


@pytest.fixture(scope="session")
def needs(hollow):
    return Needs.of(read_model(hollow("flash-next")), LoadOptions(), repacked=True)
