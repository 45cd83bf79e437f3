"""The package's rooms, and the rules between them."""

import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import strata_triton

PACKAGE = Path(strata_triton.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# A module may import from its own room and from those after it.
ROOMS = [
    *["__main__", "cli", "server", "__init__", "api", "runtime", "models", "kernels", "text", "modelfile"],
    *["phases", "device", "installation", "ipex", "pci"],
    *["copying", "host", "progress", "files", "sizes", "settings", "ggml_types", "errors"],
]
STRANGERS = {
    "cli": {"kernels", "models", "torch"},
    "server": {"kernels", "models", "torch"},
    "api": {"kernels"},
    "kernels": {"modelfile", "text"},
    "text": {"torch", "device"},
    "modelfile": {"device"},
}


def room_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_by(path):
    """Rooms of this package, and other packages."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{name}" for name in names]
        for name in names:
            first, _, rest = name.partition(".")
            room = rest.partition(".")[0]
            yield (room if room in ROOMS else "__init__") if first == "strata_triton" else first


def test_imports_point_down():
    for path in SOURCES:
        room = room_of(path)
        forbidden = set(ROOMS[: ROOMS.index(room)]) | STRANGERS.get(room, set()) | {"transformers"}
        assert not forbidden & set(imported_by(path)), path


def test_only_the_device_module_names_a_vendor():
    naming = {
        room_of(path)
        for path in SOURCES
        if re.search(r"torch\.(cuda|xpu|accelerator|Stream|Event)|pin_memory", path.read_text(encoding="utf-8"))
    }
    assert naming == {"device"}


def test_inline_assembly_stays_in_the_intrinsics():
    """Intel's compiler drops it without an error."""
    assert [path.name for path in SOURCES if "inline_asm" in path.read_text(encoding="utf-8")] == ["intrinsics.py"]


def test_the_command_starts_without_any_heavy_package():
    heavy = {"torch", "numba", "triton", "numpy", "gguf", "jinja2", "tokenizers", "fastapi", "prompt_toolkit"}
    code = f"import sys, strata_triton.cli; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
