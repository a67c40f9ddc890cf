"""What can hold the weights. Each makes a run, which is a pytree, and advances it under `jit`."""

import equinox
import jax
from flax import linen, nnx

import optax_ext
import optax_ext.flax
from pallas_kernels.tasks.memory import in_device_memory
from tests.sums import SUMS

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

    def advance(self, run, call):
        """The new run, and the metrics if they are asked for."""
        tx, params, state, setting = self.tx, run["params"], run["state"], call.setting

        def loss_of(params):
            return call.loss(self.arrays(params), state)

        if setting.route == "value_and_step":
            train_step = optax_ext.value_and_step(loss_of, tx, with_metrics=bool(setting.metrics))
            _, params, state, *metrics = train_step(params, state, **call.extra)
            return {"params": params, "state": state}, metrics
        grads = call.in_its_form(jax.grad(loss_of)(in_device_memory(params)))
        if setting.route == "update":
            updates, state = tx.update(grads, state, params, **call.extra)
            return {"params": SUMS[setting.sum](params, updates), "state": state}, []
        step = optax_ext.step_with_metrics if setting.metrics else optax_ext.step
        params, state, *metrics = step(tx, grads, state, params, **call.extra)
        return {"params": params, "state": state}, metrics


class LinenBoxes(Dicts):
    def boxed(self, arrays):
        return {name: linen.Partitioned(x, SPECS[name]) for name, x in arrays.items()}

    def advance(self, run, call):
        if call.setting.route != "value_and_step" or call.setting.metrics:
            return super().advance(run, call)
        old = optax_ext.flax.TrainState(
            step=0, apply_fn=None, params=run["params"], tx=self.tx, opt_state=run["state"]
        )
        _, new = old.value_and_apply(
            lambda x: call.loss(self.arrays(x), old.opt_state), **call.extra
        )
        return {"params": new.params, "state": new.opt_state}, []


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

    def advance(self, run, call):
        objects = nnx.merge(self.graph, run)
        model, optimizer, setting = objects["params"], objects["state"], call.setting
        state, metrics = nnx.as_pure(optimizer.opt_state), []

        def loss_of(model):
            return call.loss(self.arrays(nnx.state(model)), state)

        grads = nnx.grad(loss_of)(in_device_memory(model))
        if setting.route == "value_and_step":
            optimizer.value_and_update(model, loss_of, **call.extra)
        elif setting.route == "update":
            nnx.Optimizer.update(optimizer, model, grads, **call.extra)
        elif setting.metrics:
            metrics = [optimizer.update_with_metrics(model, grads, **call.extra)]
        else:
            optimizer.update(model, grads, **call.extra)
        return nnx.state(objects), metrics


HOLDERS = {"dicts": Dicts, "NNX": Nnx, "Linen": LinenBoxes, "Equinox": Equinox}
