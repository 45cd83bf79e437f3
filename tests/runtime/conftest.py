import functools

import pytest

from perf import synth_model
from strata_triton.models import read_config
from strata_triton.models.memory import Footprint
from strata_triton.models.tensors import find_tensors
from strata_triton.runtime.needs import Needs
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
    config = read_config(file := hollow("flash-next"))
    return Needs.of(Footprint(config, False, False), find_tensors(file, config), repacked=True)
