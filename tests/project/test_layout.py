"""Imports point one way."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    "rules",
    "formats",
    "_frontend",
    "_driver",
    "_step",
    "_optimizer",
    "wrappers",
    "aliases",
    "_muon",
    "interop",
    "flax",
    "check",
    "__init__",
]


@pytest.mark.parametrize("path", sorted(ROOT.glob("optax_ext/**/*.py")), ids=lambda x: x.stem)
def test_a_file_imports_only_from_its_own_layer_and_those_below(path):
    own = LAYERS.index(path.relative_to(ROOT / "optax_ext").parts[0].removesuffix(".py"))
    imported = re.findall(r"^ *from optax_ext\.(\w+)", path.read_text(), re.MULTILINE)
    assert [name for name in imported if LAYERS.index(name) > own] == []


def test_the_kernels_know_nothing_of_optimizers_and_nothing_uses_private_jax():
    for path in ROOT.glob("pallas_kernels/**/*.py"):
        assert not re.search(r"jax\._src|(from|import) optax", path.read_text()), path
    for path in ROOT.glob("optax_ext/**/*.py"):
        assert "jax._src" not in path.read_text(), path
