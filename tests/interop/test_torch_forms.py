"""PyTorch runs continue here in each form in which its tools save them, and go back."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from optax_ext import interop
from tests.helpers import assert_close, assert_identical

pytestmark = [
    pytest.mark.every_version,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
LAYERS, WIDTH, RATE = 3, 8, 0.01
BATCHES = np.random.default_rng(0).normal(size=(30, 16, WIDTH)).astype(np.float32)
KEYS = {"up": "0.weight", "bias": "0.bias", "down": "2.weight"}
NAMES = {leaf: [f"{i}.{key}" for i in range(LAYERS)] for leaf, key in KEYS.items()}
LAYOUT = {"names": NAMES, "transposed": ["up", "down"]}
ADAMW = optax_ext.adamw(RATE, weight_decay=0.01)
MUON = optax_ext.muon(
    RATE, matrices=optax_ext.by_path({"bias": False}, True), weight_decay=0.1, others=ADAMW
)


class Run:
    """A residual network in PyTorch, which loops over its layers."""

    def __init__(self, torch, *, has_muon=False, is_named=True):
        nn, self._torch = torch.nn, torch
        torch.manual_seed(0)
        self.model = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH, bias=False))
            for _ in range(LAYERS)
        )
        named = list(self.model.named_parameters())
        matrices = [pair for pair in named if has_muon and pair[1].ndim == 2]
        rest = [pair for pair in named if not (has_muon and pair[1].ndim == 2)]
        self.optimizers = [
            factory(own if is_named else [x for _, x in own], RATE)
            for factory, own in ((torch.optim.Muon, matrices), (torch.optim.AdamW, rest))
            if own
        ]

    def train(self, batches):
        for batch in self._torch.from_numpy(batches):
            self.model.zero_grad()
            x = batch
            for layer in self.model:
                x = x + layer(x)
            ((x - batch.sin()) ** 2).mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
        return self

    @property
    def params(self):
        saved = self.model.state_dict()
        return {k: jnp.stack([saved[x].numpy().T for x in own]) for k, own in NAMES.items()}

    def load(self, params):
        layers = {x: np.array(params[k][i]).T for k in NAMES for i, x in enumerate(NAMES[k])}
        self.model.load_state_dict(jax.tree.map(self._torch.tensor, layers))

    def distributed(self, **options):
        from torch.distributed.checkpoint import state_dict

        options = state_dict.StateDictOptions(**options)
        return state_dict.get_optimizer_state_dict(self.model, self.optimizers, options=options)


def scanned_loss(params, batch):
    def layer(x, own):
        return x + jnp.tanh(x @ own["up"] + own["bias"][None]) @ own["down"], None

    return jnp.mean((jax.lax.scan(layer, batch, params)[0] - jnp.sin(batch)) ** 2)


def continued(tx, params, state, batches):
    train_step = jax.jit(optax_ext.value_and_step(scanned_loss, tx))
    with jax.default_matmul_precision("highest"):
        for batch in batches:
            _, params, state = train_step(params, state, batch)
    return params, state


@pytest.mark.parametrize("is_named", [False, True])
def test_a_looped_run_continues_as_a_scanned_one_and_goes_back(torch, is_named):
    run, layout = Run(torch, is_named=is_named).train(BATCHES[:10]), LAYOUT
    if not is_named:
        layout = LAYOUT | {"names": {leaf: range(i, 9, 3) for i, leaf in enumerate(KEYS)}}
    state = interop.from_torch(run.optimizers[0].state_dict(), ADAMW, run.params, **layout)
    params, state = continued(ADAMW, run.params, state, BATCHES[10:20])
    assert_close(params, run.train(BATCHES[10:20]).params, rtol=0, atol=3e-7)

    back = Run(torch, is_named=is_named)
    back.load(params)
    template, options = back.optimizers[0].state_dict(), {"as_tensor": torch.from_numpy}
    back.optimizers[0].load_state_dict(
        interop.to_torch(state, ADAMW, params, template, **layout, **options)
    )
    assert_close(back.train(BATCHES[20:]).params, run.train(BATCHES[20:]).params, rtol=0, atol=5e-7)


def through_files(torch, saved, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import format_utils

    checkpoint.save({"optimizer": saved}, checkpoint_id=folder / "shards")
    format_utils.dcp_to_torch_save(folder / "shards", folder / "whole")
    return torch.load(folder / "whole", weights_only=False)["optimizer"]


def with_the_files_keys(saved):
    groups = {"param_groups": dict(enumerate(saved["param_groups"])), "state": saved["state"]}
    return {
        f"{part}.{owner}.{key}": x
        for part, owners in groups.items()
        for owner, own in owners.items()
        for key, x in own.items()
    }


def with_use_muon(saved):
    """As MuonWithAuxAdam saves it, with few options, and Python's integers as counts."""
    saved = copy.deepcopy(saved)
    for group in saved["param_groups"]:
        group["use_muon"] = "ns_steps" in group
        for key in group.keys() - {"params", "lr", "momentum", "betas", "eps", "use_muon"}:
            del group[key]
    for entries in (x for x in saved["state"].values() if "step" in x):
        entries["step"] = int(entries["step"])
    return saved


def as_fused_optimizers_save_it(saved, count=int):
    saved = copy.deepcopy(saved)
    for group in (x for x in saved["param_groups"] if "betas" in x):
        steps = [saved["state"][key].pop("step") for key in group["params"]]
        del group["foreach"], group["amsgrad"]
        group.update(step=count(steps[0]), bias_correction=True)
    return saved


FORMS = {
    "a list": lambda run, *_: [x.state_dict() for x in run.optimizers],
    "distributed": lambda run, *_: run.distributed(),
    "full, on the CPU": lambda run, *_: run.distributed(full_state_dict=True, cpu_offload=True),
    "flattened": lambda run, *_: run.distributed(flatten_optimizer_state_dict=True),
    "from files": lambda run, *rest: through_files(rest[0], run.distributed(), rest[1]),
    "flattened, from files": lambda run, *rest: through_files(
        rest[0], run.distributed(flatten_optimizer_state_dict=True), rest[1]
    ),
    "by the files' keys": lambda run, *_: with_the_files_keys(run.distributed()),
    "use_muon": lambda run, *_: with_use_muon(run.distributed()),
    "the count in the group": lambda run, *_: as_fused_optimizers_save_it(run.distributed()),
    "the count as a tensor": lambda run, *_: as_fused_optimizers_save_it(
        run.distributed(), lambda x: x.int()[None]
    ),
}


def as_text(saved):
    return json.dumps(saved, default=lambda x: x.tolist())


@pytest.mark.parametrize("has_muon", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_pytorchs_moments_and_goes_back(torch, form, has_muon, tmp_path):
    run, tx = Run(torch, has_muon=has_muon).train(BATCHES[:3]), MUON if has_muon else ADAMW
    saved = FORMS[form](run, torch, tmp_path)
    before = as_text(saved)
    state = interop.from_torch(saved, tx, run.params, **LAYOUT)

    entries, adam = run.distributed()["state"], state.others if has_muon else state
    momenta = state.matrices.inner_state if has_muon else state
    up = [entries[x]["momentum_buffer" if has_muon else "exp_avg"].T for x in NAMES["up"]]
    assert_close(momenta.mu["up"], np.stack(up), rtol=0, atol=0)
    assert_close(
        adam.nu["bias"], np.stack([entries[x]["exp_avg_sq"] for x in NAMES["bias"]]), atol=0
    )
    assert adam.count == momenta.count == 3

    back = interop.to_torch(state, tx, run.params, saved, **LAYOUT)
    assert jax.tree.structure(back) == jax.tree.structure(saved)
    assert_identical(interop.from_torch(back, tx, run.params, **LAYOUT), state)
    assert as_text(saved) == before


def test_a_muon_run_in_one_dict_continues(torch):
    run = Run(torch, has_muon=True).train(BATCHES[:10])
    start = run.params
    state = interop.from_torch(with_use_muon(run.distributed()), MUON, start, **LAYOUT)
    found, _ = continued(MUON, start, state, BATCHES[10:20])
    expected = run.train(BATCHES[10:20]).params
    # PyTorch orthogonalises in bfloat16.
    distance = optax.tree.norm(optax.tree.sub(expected, start))
    assert optax.tree.norm(optax.tree.sub(found, expected)) < 0.05 * distance


def test_the_sharded_tensors_of_a_distributed_run(torch):
    from torch import distributed
    from torch.distributed import tensor

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        weight = tensor.distribute_tensor(torch.ones(4, 2), mesh, [tensor.Shard(0)])
        optimizer = torch.optim.Adam([weight.requires_grad_()], betas=(0.5, 0.5))
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        state = interop.from_torch(optimizer.state_dict(), ADAMW, [jnp.ones((4, 2))])
    finally:
        distributed.destroy_process_group()
    assert_close(state.mu, [np.full((4, 2), 0.5)])


def saved_layers(**changes):
    entries = {"step": 7, "exp_avg": np.ones((3, 2)), "exp_avg_sq": np.ones((3, 2))}
    state = {0: entries, 1: entries | changes}
    return {"state": state, "param_groups": [{"params": [0, 1]}]}


STACK = {"w": jnp.ones((2, 2, 3), "bfloat16")}
STACKED = {"names": {"w": [0, 1]}, "transposed": ["w"]}


@pytest.mark.parametrize("is_remainder", [False, True])
def test_the_master_of_transformer_engine_carries_over(is_remainder):
    exact = np.float32([[1.001, 0.9995], [1.002, 1.0], [0.999, 1.003]])
    remainder = exact.view(np.int32).astype(np.int16)
    saved = saved_layers(master_param=remainder if is_remainder else exact)
    state = interop.from_torch(saved, ADAMW, STACK, **STACKED)
    assert_close(state.master["w"], np.stack([np.ones((2, 3)), exact.T]), rtol=0, atol=0)


def test_lists_within_a_list_fill_two_axes():
    saved = saved_layers(exp_avg=np.zeros((3, 2)))
    params, layout = {"w": jnp.ones((1, 2, 3, 2))}, {"names": {"w": [[1, 0]]}}
    state = interop.from_torch(saved, ADAMW, params, **layout)
    assert state.mu["w"].mean((2, 3)).tolist() == [[0, 1]]
    assert_close(interop.to_torch(state, ADAMW, params, saved, **layout)["state"], saved["state"])


def with_options(**options):
    return saved_layers() | {"param_groups": [{"params": [0, 1], **options}]}


@pytest.mark.parametrize(
    ("saved", "changes", "message"),
    [
        (
            saved_layers(),
            {"names": {"w": [0]}},
            r"list in names for w has shape \(1,\).*each layer",
        ),
        (saved_layers(), {"names": {"w": [0, 0]}}, "gives 0 to 2 leaves"),
        (saved_layers(), {"names": {"w": [0, 5]}}, "lacks 5 and has the extra 1.*names="),
        (saved_layers(), {"names": {"w": [0, None]}}, "for w. Pass a name, an index"),
        (saved_layers(), {"transposed": {"w": (0, 2, 1)}}, "one layer's 2 axes"),
        (saved_layers(), {"transposed": []}, r"state\[0\]\['exp_avg'\], for w, has shape"),
        (saved_layers(step=2), {}, r"state\[1\] has had 2 updates.*per_leaf_count"),
        (with_options(bias_correction=False), {}, "bias_correction=False"),
        (with_options(use_muon=True), {}, "extra 0, 1.*build tx as in PyTorch"),
        (
            with_options(use_muon=True, param_names=["a", "b"]),
            {"names": {"w": ["a", "b"]}},
            "trains a with Muon, but tx trains w with another.*convert",
        ),
        ([saved_layers(), saved_layers()], {}, "0, for w, is in 2 of the state_dicts"),
        ({"model": {}, "optim": saved_layers()}, {}, "pass its entry 'optim'"),
        ({"optim.param_groups.w.lr": 0.1}, {}, "Remove the prefix 'optim.'"),
        ({}, {}, "only rank 0"),
    ],
)
def test_bad_input_is_named_and_nothing_changes(saved, changes, message):
    before = as_text(saved)
    with pytest.raises((TypeError, ValueError), match=message):
        interop.from_torch(saved, ADAMW, STACK, **STACKED | changes)
    assert as_text(saved) == before
