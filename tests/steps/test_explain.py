import jax
import jax.numpy as jnp
import optax

import optax_ext


def test_reports_each_leaf():
    params = dict(half=jnp.ones((2, 3), "bfloat16"), ids=jnp.arange(2), other=jnp.ones(4))
    labels = dict(half="ours", ids="ours", other="sgd")
    tx = optax.partition(dict(ours=optax_ext.adam(0.1, amsgrad=True), sgd=optax.sgd(0.1)), labels)
    report = optax_ext.explain(tx, jax.device_put(params, jax.devices("cpu")[0]))
    assert [(leaf.path, leaf.backend, leaf.state_bytes) for leaf in report.leaves] == [
        ("['half']", "cpu", 96),
        ("['ids']", "none", 0),
        ("['other']", "xla", 0),
    ]
    assert "CPU kernel, in place" in str(report)
    assert str(report).splitlines()[0].startswith("12 parameters, 96 bytes of state")


def test_takes_abstract_leaves_of_any_size_beside_leaves_that_are_no_arrays():
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(), (0, 2), (3,)]]
    report = optax_ext.explain(optax_ext.adam(0.1), [*arrays, jax.nn.relu, "name"])
    assert [leaf.state_bytes for leaf in report.leaves] == [8, 0, 24]


def test_reports_a_forced_kernel_and_what_it_leaves(kernel):
    report = optax_ext.explain(optax_ext.adam(0.1, **kernel), [jnp.ones(3), jnp.ones(0)])
    assert [leaf.backend for leaf in report.leaves] == [kernel["backend"], "xla"]
    assert report.leaves[1].reason == "it is empty"
