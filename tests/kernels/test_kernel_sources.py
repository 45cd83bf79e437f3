"""Rules for the order of a kernel's steps, which the interpreter cannot see, since it runs one program at a time."""

import ast

import pytest

from tests.support.command import ROOT

SOURCES = sorted((ROOT / "strata_triton/kernels").glob("[gf]*/*.py"))  # gpu and formats
FUNCTIONS = {
    node.name: node
    for path in SOURCES
    for node in ast.parse(path.read_text(encoding="utf-8")).body
    if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(mark) for mark in node.decorator_list)
}
OVERLAPPING = [
    name
    for name, function in FUNCTIONS.items()
    if name.endswith("_kernel") and "OVERLAP" in [argument.arg for argument in function.args.args]
]
# Of the attention metadata, which no kernel writes.
TABLE_READERS = {"token_of", "run_of", "in_state", "page_of", "page_address"}
WEIGHT_READERS = {"first_cells", "load_constants"}  # of weights that no kernel is writing
ROUTE_READERS = {"member_of", "_find_expert"}  # for down alone: the kernel before it has waited for the routes


def calls_in(node):
    """Yield a node's calls in the order in which they are made: a call's arguments come before it."""
    for child in ast.iter_child_nodes(node):
        yield from calls_in(child)
    if isinstance(node, ast.Call):
        yield node


def awaits(statements, early=frozenset()):
    """Whether every way through them calls `await_inputs(OVERLAP)`. Raises if memory is touched before that."""
    for statement in statements:
        if isinstance(statement, ast.Return):
            return False
        if isinstance(statement, ast.If | ast.For | ast.While):
            awaits([ast.Expr(statement.iter if isinstance(statement, ast.For) else statement.test)], early)
            unwaited = [branch for branch in (statement.body, statement.orelse) if not awaits(branch, early)]
            if not unwaited:
                return True
            assert not any("return" in ast.unparse(branch) for branch in unwaited), "it may end before it waits"
            continue
        for call in calls_in(statement):
            name = ast.unparse(call.func)
            assert not name.startswith(("tl.load", "tl.store", "tl.atomic")), f"{ast.unparse(call)} comes first"
            passes_it_on = "OVERLAP" in map(ast.unparse, call.args)
            if name == "await_inputs" and passes_it_on:
                return True
            is_followed = name in FUNCTIONS.keys() - TABLE_READERS - WEIGHT_READERS - early
            if is_followed and awaits(FUNCTIONS[name].body, early) and passes_it_on:
                return True
    return False


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(name):
    assert awaits(FUNCTIONS[name].body, ROUTE_READERS if name == "_down_kernel" else frozenset())


@pytest.mark.parametrize(
    "body",
    [
        "x = 1",
        "await_inputs(False)",
        "tl.load(x); await_inputs(OVERLAP)",
        "load_groups(x, 0, 1, True); await_inputs(OVERLAP)",
        "member_of(x, 1, 0); await_inputs(OVERLAP)",
        "if x: await_inputs(OVERLAP)",
        "if x: return\nawait_inputs(OVERLAP)",
    ],
)
def test_the_rule_catches_a_kernel_that_does_not(body):
    assert len(OVERLAPPING) > 10
    with pytest.raises(AssertionError):
        assert awaits(ast.parse(body).body)


def test_kernels_take_the_barrier_that_fences_global_memory():
    assert [path.name for path in SOURCES if "debug_barrier" in path.read_text(encoding="utf-8")] == ["barrier.py"]
