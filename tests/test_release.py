"""The package as users get it, in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import strata_triton as st
from perf.soak import CHAT, Request, answer, server
from tests.support.command import ROOT
from tests.support.talking import HELLO

_NO_LEFTOVERS = shutil.ignore_patterns("__pycache__")
_OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
_OUTSIDE["NUMBA_OPT"] = "1"  # each installation compiles the CPU's kernels anew, for a few tokens


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=_OUTSIDE, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(*arguments, cwd):
    return run(sys.executable, "-m", "pip", *arguments, cwd=cwd)


@pytest.fixture
def wheel(tmp_path):
    shutil.copytree(ROOT / "strata_triton", tmp_path / "source" / "strata_triton", ignore=_NO_LEFTOVERS)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    pip("wheel", "--no-deps", "--no-build-isolation", "./source", cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")
    return next(tmp_path.glob("*.whl"))


def link_requirements(distribution, extras, site, seen):
    """Those that it declares and no others, from this environment: installing torch anew would take minutes."""
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and needed not in seen:
            seen.add(needed)
            found = metadata.distribution(needed.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_requirements(found, {"", *needed.extras}, site, seen)


def check_generate_and_serve(folder, model):
    command, flags = folder / "env/bin/strata-triton", ["--device", "cpu", "--temperature", 0, "--max-tokens", 8]
    expected = st.generate(model, HELLO, device="cpu", temperature=0, max_tokens=8).text
    assert run(command, "generate", model, "hello", *flags, cwd=folder) == expected.replace("\r", "\n") + "\n"
    with server([command, "serve", model, *flags], cwd=folder, env=_OUTSIDE) as (_, port):
        assert answer(port, Request(CHAT, {"messages": HELLO}), stream=True)["content"] == expected
        only_one = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
        assert answer(port, Request(CHAT, {"messages": HELLO, "response_format": only_one}), False)["content"] == "1"


def test_the_wheel_is_whole_and_needs_only_what_it_declares(wheel, tiny, tmp_path):
    sources = [path for path in (ROOT / "strata_triton").rglob("*") if path.suffix in (".py", ".json", ".typed")]
    sources += (ROOT / "strata_triton/server/page").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in sources} >= {"strata_triton/py.typed"}
    venv.create(tmp_path / "env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    pip("--python", "env/bin/python", "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    link_requirements(next(metadata.distributions(name="strata-triton", path=[str(site)])), {"server"}, site, set())
    check_generate_and_serve(tmp_path, tiny.gguf)


@pytest.mark.parametrize(("system", "triton"), [("linux", "triton"), ("win32", "triton-windows")])
def test_the_cuda_extra_names_a_triton_that_the_system_has(system, triton):
    declared = map(Requirement, metadata.requires("strata-triton"))
    there = {"extra": "cuda", "sys_platform": system}
    assert [needed.name for needed in declared if needed.marker and needed.marker.evaluate(there)] == [triton]


@pytest.mark.slow
def test_the_nvidia_line_resolves_to_wheels_for_windows(tmp_path):
    """pip judges markers by its own system, so this takes uv."""
    pip("install", "--target", "tools", "uv", cwd=tmp_path)
    there = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.12", "--only-binary", ":all:"
    extras = "--extra", "cuda", "--extra", "server"
    pins = run(tmp_path / "tools/bin/uv", "pip", "compile", ROOT / "pyproject.toml", *extras, *there, cwd=tmp_path)
    assert "\ntriton-windows==" in pins and "\ntriton==" not in pins


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_real_installation(source, wheel, tiny, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    repository = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips want a host
    url = wheel.as_uri() if source == "wheel" else repository
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    pip("--python", "env/bin/python", "install", "--no-compile", torch, f"strata-triton[server] @ {url}", cwd=tmp_path)
    check_generate_and_serve(tmp_path, tiny.gguf)
