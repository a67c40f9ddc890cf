"""Imports point one way, and all that leans on the insides of JAX lies in one folder."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = (
    "inputs",
    "formats",
    "state",
    "engine",
    "contract",
    "chains",
    "optimizers",
    "wrappers",
    "steps",
)
LAYERS = [
    "pallas_kernels",
    *(f"pallas_kernels.{name}" for name in ("tracing", "tasks", "backends", "running")),
    "optax_ext.states",
    "optax_ext._src.version",
    *(f"optax_ext._src.{name}" for name in FOLDERS),
    *("optax_ext.interop", "optax_ext.flax", "optax_ext"),
    "optax_ext.check",
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("optax_ext", "pallas_kernels")
    for path in sorted((ROOT / package).rglob("*.py"))
}
INSIDES = ("jax.extend", "jax.interpreters", "jax.core", "jax.lib", "jaxlib")
ALLOWED = ("jax.core.Tracer", "jaxlib.mlir")
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def layer_of(module):
    return LAYERS.index(max((x for x in LAYERS if is_within(module, [x])), key=len))


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = imported(SOURCES[module].read_text())
    return {x if x in SOURCES else x.rpartition(".")[0] for x in names} & SOURCES.keys()


def insides_used(source):
    """Imports of JAX's insides, paths into them, and private attributes of others' objects."""
    attributes = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Attribute)]
    inner = {id(x.value) for x in attributes}
    paths = [*imported(source), *(ast.unparse(x) for x in attributes if id(x) not in inner)]
    found = [x for x in paths if is_within(x, INSIDES) and not is_within(x, ALLOWED)]
    found += [x for x in paths if x.startswith("jax") and "._src" in x]
    for node in attributes:
        is_private = node.attr.startswith("_") and not node.attr.endswith("_")
        is_own = ast.unparse(node.value) == "self" or f"def {node.attr}(" in source
        if is_private and not is_own and node.attr not in OF_NAMED_TUPLES:
            found.append(ast.unparse(node))
    return found


def test_a_file_imports_only_from_its_own_layer_and_those_before_it():
    upward = [(x, y) for x in SOURCES for y in own_imports(x) if layer_of(y) > layer_of(x)]
    assert upward == []


def test_imports_run_in_no_circle():
    order = graphlib.TopologicalSorter({module: own_imports(module) for module in SOURCES})
    assert len(list(order.static_order())) == len(SOURCES)


def test_no_two_folders_import_each_other():
    folders = collections.defaultdict(set)
    for module, path in SOURCES.items():
        if path.name != "__init__.py":
            folders[path.parent] |= {SOURCES[x].parent for x in own_imports(module)} - {path.parent}
    # The public names at the top of the package use `_src`, which in turn needs their states.
    top = ROOT / "optax_ext"
    order = graphlib.TopologicalSorter({k: x - {top} for k, x in folders.items()})
    assert list(order.static_order())


def test_no_two_classes_share_a_name():
    nodes = (x for path in SOURCES.values() for x in ast.walk(ast.parse(path.read_text())))
    names = collections.Counter(x.name.lstrip("_") for x in nodes if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_init_file_holds_logic():
    for path in (x for x in SOURCES.values() if x.name == "__init__.py"):
        for node in ast.parse(path.read_text()).body[1:]:
            assert isinstance(node, ast.ImportFrom) or ast.unparse(node).startswith("__all__"), path


def test_only_the_tracing_folder_uses_the_insides_of_jax():
    for module, path in SOURCES.items():
        found = insides_used(path.read_text())
        assert not any("._src" in x for x in found), module
        assert not found or is_within(module, ["pallas_kernels.tracing"]), module


@pytest.mark.parametrize(
    "line",
    [
        "from jax._src import core",
        "from jax import extend",
        "import jax.interpreters.mlir",
        "jax.core.eval_context()",
        "jax.config._value_holders",
        "tracer._trace",
    ],
)
def test_each_way_into_the_insides_is_found(line):
    assert insides_used(line)


def test_the_kernels_know_nothing_of_optax():
    for module in (x for x in SOURCES if is_within(x, ["pallas_kernels"])):
        assert not any(x.startswith("optax") for x in imported(SOURCES[module].read_text())), module
