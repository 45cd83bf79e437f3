"""Code paths that this machine would not take by itself. Each needs a process of its own."""

import json
import platform
import re
from pathlib import Path

import psutil
import pytest

from tests.support.command import ROOT, run_python
from tests.support.families import FAMILIES
from tests.support.targets import has_compilers

_AVX2 = "+sse4.2,+ssse3,+avx,+avx2,+fma,+f16c"


def run(arguments, **environment):
    done = run_python(*arguments, **environment)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64" or not psutil.LINUX, reason="names x86 instruction sets")
@pytest.mark.parametrize(
    ("name", "features"),
    [("haswell", _AVX2), pytest.param("x86-64", "+sse2", marks=pytest.mark.slow)],
    ids=["avx2", "portable"],
)
def test_cpu_kernels_on_other_instruction_sets(name, features):
    if "avx2" in features and "avx512_vnni" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU lacks AVX2, or takes that form in all other tests")
    chosen = "numba and (random_bytes or every_type or cpu_rows or mixed_types or nan_is_not_lost or test_attend)"
    output = run(
        ["-m", "pytest", "-q", "tests/kernels", "-k", chosen], NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features
    )
    assert " passed" in output


def test_the_triton_kernels_compile_for_a_gpu(tiny, headed_models):
    """The interpreter accepts much that the compiler does not."""
    if not has_compilers():
        pytest.skip("this Triton has no NVIDIA compiler")
    report = json.loads(run(["-m", "tests.support.compile_only", str(headed_models("qwen4exp").gguf), str(tiny.gguf)]))
    sources = "".join(path.read_text() for path in (ROOT / "strata_triton/kernels/gpu").glob("*.py"))
    assert set(report["kernels"]) == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert report["after load"] == [], "a prompt's length must not need a new kernel"
    assert report["unchecked"] == [], "the first load must check the very binaries that the model runs"
    beside = report["buffers beside a codebook"]
    assert max(beside) > 48 << 10
    assert [size for size in beside if 40 << 10 < size <= 48 << 10] == [], "the driver would refuse such a launch"
    assert report["assembly on nvidia"] and not report["assembly elsewhere"]


def test_a_load_compiles_and_checks_all_that_each_family_launches(tiny_models):
    files = [str(tiny_models(family).gguf) for family in FAMILIES]
    assert json.loads(run(["-m", "tests.support.uncovered", *files])) == {file: [] for file in files}


_WITH_A_WORKER = """
import os, pathlib, torch
from tests.support import compile_only
from strata_triton.kernels.gpu import compile_workers, launching
from strata_triton.kernels.parity.placement import Fetch
from strata_triton.kernels.parity.weights import Expand

compile_only.pretend("sm_90")
cpu, cache = torch.device("cpu"), pathlib.Path(os.environ["TRITON_CACHE_DIR"])
variants = [*Fetch("Q4_0", 64).variants(cpu), *Expand("IQ4_NL", 64).variants(cpu)]
launching.hash_sources(variants)
print(compile_workers._start(variants, cpu).wait(), len(list(cache.rglob("*.cubin"))))
assert not launching.compile_in_parallel(variants, cpu, lambda count: None)
print(len(list(cache.rglob("*.cubin"))))
"""


def test_a_compile_worker_compiles_the_very_binaries_that_the_load_needs(tmp_path):
    if not has_compilers():
        pytest.skip("this Triton has no NVIDIA compiler")
    assert run(["-c", _WITH_A_WORKER], TRITON_CACHE_DIR=str(tmp_path)).split() == ["0", "3", "3"]
