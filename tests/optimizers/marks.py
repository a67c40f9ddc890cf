"""Writes Muon's marks by hand, and compares them with those that are found."""

import jax

import optax_ext
from tests.helpers import assert_identical


def by_name(params, marks):
    """The first mark whose words all occur in a leaf's path, and else False."""

    def mark(path, _):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return next((x for k, x in marks.items() if all(w in name for w in k.split())), False)

    return jax.tree.map_with_path(mark, params)


def assert_same_muon_step(loss, params, by_hand):
    grads = jax.jit(jax.grad(loss))(params)

    def stepped(marks):
        tx = optax_ext.muon(0.02, matrices=marks)
        return jax.jit(lambda: optax_ext.step(tx, grads, tx.init(params), params)[0])()

    assert any(jax.tree.leaves(by_hand))
    assert_identical(stepped(optax_ext.matrices_of(loss, params)), stepped(by_hand))
