"""What can hold the weights. Each makes a run, which is a pytree, and advances it under `jit`."""

import equinox
import jax
import optax
from flax import linen, nnx

import optax_ext
import optax_ext.flax

SPECS = {"bias": (None,), "kernel": (None, "x"), "stack": (None, "x", None)}


class Dicts:
    def __init__(self, tx):
        self.tx = tx

    def boxed(self, arrays):
        return arrays

    def arrays(self, params):
        return dict(zip(SPECS, jax.tree.leaves(params), strict=True))

    def start(self, arrays):
        params = self.boxed(arrays)
        return {"params": params, "state": self.tx.init(params)}

    def masters(self, run):
        return self.arrays(optax_ext.get_masters(self.tx, run["state"], run["params"]))

    def advance(self, run, loss, route):
        tx, params, state = self.tx, run["params"], run["state"]

        def loss_of(params):
            return loss(self.arrays(params))

        if route == "value_and_step":
            _, params, state = optax_ext.value_and_step(loss_of, tx)(params, state)
        elif route == "update":
            updates, state = tx.update(jax.grad(loss_of)(params), state, params)
            params = optax.apply_updates(params, updates)
        else:
            params, state, *_ = getattr(optax_ext, route)(
                tx, jax.grad(loss_of)(params), state, params
            )
        return {"params": params, "state": state}


class LinenBoxes(Dicts):
    def boxed(self, arrays):
        return {name: linen.Partitioned(x, SPECS[name]) for name, x in arrays.items()}

    def advance(self, run, loss, route):
        if route != "value_and_step":
            return super().advance(run, loss, route)
        state = optax_ext.flax.TrainState(
            step=0, apply_fn=None, params=run["params"], tx=self.tx, opt_state=run["state"]
        )
        _, state = state.value_and_apply(lambda params: loss(self.arrays(params)))
        return {"params": state.params, "state": state.opt_state}


class _Module(equinox.Module):
    bias: jax.Array
    kernel: jax.Array
    stack: jax.Array


class Equinox(Dicts):
    def boxed(self, arrays):
        return _Module(**arrays)


class Nnx(Dicts):
    """Through `update` it takes Flax's own optimizer, and else ours."""

    def start(self, arrays):
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        names = {name: {"out_sharding": spec} if has_mesh else {} for name, spec in SPECS.items()}
        model = nnx.Dict({name: nnx.Param(x, **names[name]) for name, x in arrays.items()})
        optimizer = optax_ext.flax.Optimizer(model, self.tx, wrt=nnx.Param)
        self.graph, run = nnx.split({"params": model, "state": optimizer})
        return run

    def masters(self, run):
        objects = nnx.merge(self.graph, run)
        arguments = nnx.as_pure((objects["state"].opt_state, nnx.state(objects["params"])))
        return self.arrays(optax_ext.get_masters(self.tx, *arguments))

    def advance(self, run, loss, route):
        objects = nnx.merge(self.graph, run)
        model, optimizer = objects["params"], objects["state"]

        def loss_of(model):
            return loss(self.arrays(nnx.state(model)))

        grads = nnx.grad(loss_of)(model)
        if route == "value_and_step":
            optimizer.value_and_update(model, loss_of)
        elif route == "update":
            nnx.Optimizer.update(optimizer, model, grads)
        elif route == "step_with_metrics":
            optimizer.update_with_metrics(model, grads)
        else:
            optimizer.update(model, grads)
        return nnx.state(objects)


HOLDERS = {"dicts": Dicts, "NNX": Nnx, "Linen": LinenBoxes, "Equinox": Equinox}
