"""The package's rooms, and the rules between them."""

import ast
import graphlib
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
    *["__main__", "cli", "server", "tools", "__init__", "api", "runtime", "models", "kernels", "options"],
    *["text", "modelfile", "device", "support"],
]
STRANGERS = {
    "cli": {"runtime", "kernels", "models", "device", "torch"},
    "server": {"runtime", "kernels", "models", "device", "torch"},
    "api": {"kernels"},
    "kernels": {"modelfile", "text"},
    "text": {"torch", "device"},
    "modelfile": {"device"},
}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES
}


def room_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def names_imported_by(path):
    """In full, wherever the import stands: in a function, or under TYPE_CHECKING too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_by(path):
    """Rooms of this package, and other packages."""
    for name in names_imported_by(path):
        first, _, rest = name.partition(".")
        room = rest.partition(".")[0]
        yield (room if room in ROOMS else "__init__") if first == "strata_triton" else first


def test_imports_point_down():
    for path in SOURCES:
        room = room_of(path)
        forbidden = set(ROOMS[: ROOMS.index(room)]) | STRANGERS.get(room, set()) | {"transformers"}
        assert not forbidden & set(imported_by(path)), path


def test_no_modules_import_each_other_however_indirectly():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    imports = {name: set(map(module_of, names_imported_by(path))) - {name} for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # it raises with the cycle, if there is one
    assert order.index("strata_triton.kernels.gpu") < order.index("strata_triton.kernels.backend")


def test_commands_and_the_server_use_no_private_attribute_of_another_object():
    for path in SOURCES:
        for node in nodes_of(path) if room_of(path) in ("cli", "server") else ():
            if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
                assert ast.unparse(node.value) == "self", (path, node.lineno)


def files_with(text):
    return [path.relative_to(PACKAGE).as_posix() for path in SOURCES if text in path.read_text(encoding="utf-8")]


def test_graphs_are_captured_in_one_place():
    assert files_with("capture_begin") == ["device/graphs.py"] and not files_with(".graph(")


def test_only_timing_and_dry_runs_have_context_variables():
    assert files_with("ContextVar(") == ["device/phases.py", "kernels/gpu/launching.py"]


def test_every_thread_is_started_where_ctrl_c_cannot_lose_it():
    assert files_with("ThreadPoolExecutor") == ["support/threads.py"]
    assert set(files_with("threading.Thread(")) <= set(files_with("with deferred_interrupt():"))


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
