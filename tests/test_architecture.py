"""Imports run one way, and the base install needs no framework."""

import ast
from pathlib import Path

from support import python

import steprule

SOURCE = Path(steprule.__file__).parent
# A module may import from its own part and from earlier layers.
LAYERS = [
    {"graph", "extras"},
    {"rules"},
    {"storage", "table"},
    {"program"},
    {"backends", "equations"},
    {"helptext"},
    {"constructors"},
    {"engine"},
    {"torch", "numpy", "optax"},
    {"keras"},
    {"transfer", "explain", "compare", "bench"},
    {"paths"},
    {"cli"},
    {"__main__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
FRAMEWORKS = {"torch", "jax", "optax", "keras", "tensorflow", "triton"}
MODULES = [path for path in sorted(SOURCE.rglob("*.py")) if path != SOURCE / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def part_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def ours(path):
    return {name[1] for name in imports(path) if name[0] == "steprule" and name[1:] and name[1] in DEPTH}


def test_imports_run_one_way():
    wrong = [
        (path.name, part)
        for path in MODULES
        for part in ours(path) - {part_of(path)}
        if DEPTH[part] >= DEPTH[part_of(path)]
    ]
    assert wrong == []


def test_compare_uses_only_the_public_api():
    used = {part for path in MODULES if part_of(path) == "compare" for part in ours(path)}
    assert used <= {"compare", "extras", "torch", "numpy", "optax", "keras"}


def test_only_two_back_ends_import_a_framework_below_the_front_ends():
    below = [path for path in MODULES if DEPTH[part_of(path)] <= DEPTH["engine"]]
    importing = [path for path in below if FRAMEWORKS & {name[0] for name in imports(path)}]
    assert [path.name for path in importing if path.parent.name != "triton"] == ["on_jax.py"]


def test_each_rule_fits_on_a_screen():
    for rule in steprule.RULES.values():
        lines = [line for _, _, line in rule.update.__code__.co_lines() if line]
        assert max(lines) - min(lines) < 25, rule


def test_importing_needs_no_framework_and_a_missing_extra_is_named():
    program = f"""
    import importlib, sys
    import steprule
    print(sorted({FRAMEWORKS | {"numba"}} & sys.modules.keys()))
    sys.modules.update(dict.fromkeys({FRAMEWORKS}))
    import steprule.numpy
    for front_end in ("torch", "optax", "keras"):
        try:
            importlib.import_module("steprule." + front_end)
        except ImportError as error:
            print(str(error).split("'")[2])
    """
    assert python(program).split() == ["[]", "torch", "jax", "keras"]
