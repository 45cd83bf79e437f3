"""What `perf/slow_bus.py` repeats, seen through stand-ins for the kernels and for CUDA's runtime."""

import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from perf import slow_bus
from strata_triton.kernels.backend import Kernels
from tests.support.command import run_python

# It counts copies. An address below 100 is the device's.
_RUNTIME = """
int copies;
int cudaMemcpyAsync(void *target, void *source, long bytes, int kind, void *stream) { return copies++, !target; }
int cudaMemcpy(void *target, void *source, long bytes, int kind) { return copies++, 0; }
int cudaPointerGetAttributes(int *type, long pointer) { return *type = pointer < 100 ? 2 : 1, 0; }
"""
_PROGRAM = """
import ctypes, sys
copies = ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "copies")
for name, *arguments in eval(sys.argv[2]):
    copies.value = 0
    getattr(ctypes.CDLL(None), name)(*map(ctypes.c_long, arguments), None)
    print(copies.value)
"""


@pytest.fixture
def kernels():
    """A backend that is slowed three times, and the record of what reaches its real operations."""
    real = mock.Mock(spec=Kernels)
    backend = SimpleNamespace(**{name: getattr(real, name) for name in dir(Kernels) if not name.startswith("_")})
    vars(backend).update(slow_bus.slowed(backend, 3, "decoy"))
    return backend, real


@pytest.mark.parametrize("name", ["fetch", "copy_experts", "write_back"])
@pytest.mark.parametrize(("crosses", "launches"), [(True, 3), (False, 1)])
def test_a_kernel_is_repeated_if_it_crosses_the_bus(name, crosses, launches, kernels):
    backend, real = kernels
    options = {"background": True} if name == "fetch" else {}
    getattr(backend, name)("list", "part", crosses, **options)
    assert real.mock_calls == [getattr(mock.call, name)("list", "part", crosses, **options)] * launches


@pytest.mark.parametrize(("rows", "repeats"), [(1, 0), (8, 2)])
def test_the_exchange_with_the_cpu_takes_effect_once(rows, repeats, kernels):
    backend, real = kernels
    x = torch.zeros(rows, 2560)
    backend.publish(x, "ids", "weights", "table", 0, "mailbox")
    backend.collect(x, "sums")
    assert [call.args[-1] for call in real.publish.mock_calls] == ["decoy"] * repeats + ["mailbox"]
    assert [call.args[0] is x for call in real.collect.mock_calls] == [False] * repeats + [True]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="preloads a library that cc builds")
def test_the_library_repeats_large_copies_in_both_directions(tmp_path):
    library, runtime, large = tmp_path / "slow_bus.so", tmp_path / "libcudart.so.13", slow_bus.LARGE
    slow_bus.build(library)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", "-xc", "-", "-o", runtime]
    subprocess.run(command, input=_RUNTIME, text=True, check=True)
    expected = {
        ("cudaMemcpyAsync", 1, 200, large, 1): 3,
        ("cudaMemcpyAsync", 200, 1, large, 2): 3,
        ("cudaMemcpy", 200, 1, large, 2): 3,
        ("cudaMemcpyAsync", 1, 200, large - 1, 1): 1,
        ("cudaMemcpyAsync", 1, 2, large, 3): 1,  # within the device
        ("cudaMemcpyAsync", 200, 1, large, 4): 3,  # the direction follows from the addresses
        ("cudaMemcpyAsync", 1, 2, large, 4): 1,
        ("cudaMemcpyAsync", 0, 200, large, 1): 1,  # it fails
    }
    done = run_python("-c", _PROGRAM, runtime, list(expected), LD_PRELOAD=str(library), SLOW_BUS="3")
    assert list(map(int, done.stdout.split())) == list(expected.values()), done.stderr


@pytest.mark.parametrize("times", ["0", "-2", "1.5", "bench"])
def test_a_bad_factor_is_refused(times, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["slow_bus.py", times, "bench"])
    with pytest.raises(SystemExit):
        slow_bus.main()
    assert f"K: must be a positive integer, not '{times}'" in capsys.readouterr().err
