"""Moving a run between frameworks and between settings."""

import collections
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES
from optax_ext import interop
from tests.helpers import assert_close, assert_identical, random_tree, train, types
from tests.optimizers.test_trajectories import DATA, EXACT

pytestmark = pytest.mark.every_version
SHAPES = {"kernel": (64, 65), "bias": (3,)}
STEPS = [random_tree(SHAPES, seed=seed, scale=1 / seed) for seed in range(1, 7)]


def test_radams_state_is_not_taken_for_adams(torch):
    weight = torch.ones(2, requires_grad=True)
    optimizer, weight.grad = torch.optim.RAdam([weight]), torch.ones(2)
    optimizer.step()
    with pytest.raises(ValueError, match="RAdam"):
        interop.from_torch(optimizer.state_dict(), optax_ext.adam(0.1), [jnp.ones(2)])


@pytest.mark.parametrize("rule", ["AdamW", "Adadelta"])
def test_a_pytorch_run_continues_here_and_goes_back(torch, rule):
    x = np.random.default_rng(0).normal(size=(300, 16, 5)).astype(np.float32)

    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        named = list(model.named_parameters())
        groups = [
            dict(params=named[::2], weight_decay=0.1),
            dict(params=named[1::2], weight_decay=0.0, lr=rate / 2),
        ]
        return model, getattr(torch.optim, rule)(groups, rate, **options)

    def run(model, optimizer, batches):
        for batch in torch.from_numpy(batches):
            optimizer.zero_grad()
            ((model(batch)[:, 0] - batch.sum(1).sin()) ** 2).mean().backward()
            optimizer.step()
        return {name: jnp.array(p.detach().numpy().T) for name, p in model.named_parameters()}

    def loss(p, batch):
        y = jnp.tanh(batch @ p["0.weight"] + p["0.bias"][None]) @ p["2.weight"] + p["2.bias"][None]
        return jnp.mean((y[:, 0] - jnp.sin(batch.sum(1))) ** 2)

    rate, options = (3e-3, dict(amsgrad=True)) if rule == "AdamW" else (0.5, {})
    model, optimizer = start()
    params = run(model, optimizer, x[:100])
    weights = {name: "weight" in name for name in params}
    mask = {"mask" if rule == "AdamW" else "weight_decay_mask": weights}
    scales = {name: 1.0 if is_weight else 0.5 for name, is_weight in weights.items()}
    tx = getattr(optax_ext, rule.lower())(
        rate, weight_decay=0.1, lr_scale=scales, **mask, **options
    )
    layout = dict(transposed=["0.weight", "2.weight"])

    state = interop.from_torch(optimizer.state_dict(), tx, params, **layout)
    step = jax.jit(lambda p, s, batch: optax_ext.step(tx, jax.grad(loss)(p, batch), s, p))
    with jax.default_matmul_precision("highest"):
        for batch in x[100:200]:
            params, state = step(params, state, batch)

    model, optimizer = start()
    model.load_state_dict({name: torch.tensor(np.array(p).T) for name, p in params.items()})
    optimizer.load_state_dict(
        interop.to_torch(
            state, tx, params, optimizer.state_dict(), as_tensor=torch.from_numpy, **layout
        )
    )
    assert_close(run(model, optimizer, x[200:]), run(*start(), x), atol=2e-6)


def test_takes_bfloat16_tensors(torch):
    param = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    optimizer, param.grad = torch.optim.Adam([param], betas=(0.5, 0.5)), torch.ones_like(param)
    optimizer.step()
    state = interop.from_torch(
        optimizer.state_dict(), optax_ext.adam(0.1), [jnp.ones(3, "bfloat16")]
    )
    assert_close((state.mu, state.master), ([np.full(3, 0.5)], [np.ones(3)]))


CONV = {"conv": {"kernel": jnp.zeros((2, 3, 4))}, "bias": jnp.zeros(4)}
LAYOUT = dict(names={"conv/kernel": 0, "bias": 1}, transposed={"conv/kernel": (1, 2, 0)})


def torch_dict(bias_steps=7):
    def entry(shape, steps):
        values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        return dict(step=np.float32(steps), exp_avg=-values, exp_avg_sq=values)

    return dict(
        state={0: entry((4, 2, 3), 7), 1: entry((4,), bias_steps)},
        param_groups=[dict(params=[0, 1])],
    )


def test_axes_steps_and_schedules_carry_over_without_pytorch():
    saved = torch_dict(bias_steps=2)
    tx = optax.chain(
        optax.scale_by_schedule(lambda _: 1.0), optax_ext.adam(0.1, per_leaf_count=True)
    )
    schedule, own = state = interop.from_torch(saved, tx, CONV, **LAYOUT)
    assert (schedule.count, own.count, own.leaf_count) == (7, 7, {"conv": {"kernel": 7}, "bias": 2})
    assert own.nu["conv"]["kernel"][1, 2, 3] == saved["state"][0]["exp_avg_sq"][3, 1, 2]
    assert_identical(interop.to_torch(state, tx, CONV, saved, **LAYOUT), saved)


def test_nnx_variables_go_by_their_plain_names():
    params = nnx.state(
        nnx.Dict(
            conv=nnx.Dict(kernel=nnx.Param(CONV["conv"]["kernel"])), bias=nnx.Param(CONV["bias"])
        )
    )
    state = interop.from_torch(torch_dict(), optax_ext.adam(0.1), params, **LAYOUT)
    assert_close(state.nu["bias"][...], np.arange(4))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d["state"][0].pop("exp_avg"), r"state\[0\], for conv/kernel, lacks exp_avg"),
        (lambda d: d["state"][1].update(max_exp_avg_sq=np.ones(4)), "extra max_exp_avg_sq"),
        (
            lambda d: d["state"][1].update(exp_avg=np.ones(5)),
            r"'exp_avg'\], for bias, has shape \(5,\)",
        ),
        (lambda d: d["state"].update({9: {}}), r"extra indices \[9\]"),
        (lambda d: d["state"][1].update(step=2), "bias has had 2 updates in 7.*per_leaf_count"),
        (
            lambda d: (d["param_groups"][0]["params"].append(2), d["state"].update({2: {}})),
            "extra 2",
        ),
        (lambda d: d["param_groups"][0]["params"].pop(), "lacks 1"),
        (lambda d: d.pop("param_groups"), "state_dict"),
    ],
)
def test_a_bad_entry_is_named_and_nothing_changes(spoil, message):
    spoil(saved := torch_dict())
    before = copy.deepcopy(saved)
    with pytest.raises(ValueError, match=message):
        interop.from_torch(saved, optax_ext.adam(0.1), CONV, **LAYOUT)
    assert_identical(saved, before)


def paddle_dict(name):
    """A recorded run's last state, under the keys that Paddle 3.3.1 gives it."""
    case = next(case for case in EXACT if case["name"] == name)
    recording = np.load(DATA / case["file"])
    entries = dict(
        m="moment1",
        v="moment2",
        vmax="moment2_max",
        sq_grad="_avg_squared_grad",
        sq_update="_avg_squared_update",
    )
    saved = {"LR_Scheduler": {"last_epoch": 30}}
    for i, leaf in enumerate(case["leaves"]):
        saved |= {
            f"{leaf}.w_0_{entries[key]}_0": recording[f"{key}/{leaf}"]
            for key in case["state"]
            if key in entries
        }
        saved |= {
            f"{leaf}.w_0_{key}_acc_0": recording[key][i : i + 1].astype(np.float32)
            for key in case["state"]
            if "pow" in key
        }
    params = {leaf: jnp.asarray(recording[f"param/{leaf}"][-1]) for leaf in case["leaves"]}
    return saved, params, {leaf: f"{leaf}.w_0" for leaf in params}


def test_paddle_powers_become_counts():
    saved, params, names = paddle_dict("paddle_adamw_grad_none")
    tx = optax_ext.adamw(0.01, b2=0.95, per_leaf_count=True, convention="paddle")
    state = interop.from_paddle(saved, tx, params, names=names)
    assert state.leaf_count == dict(a=27, b=30, c=24, d=30, e=27)
    assert_close(state.tallies["paddle_b2"]["c"], 25 * np.log(0.95))
    assert_close(state.nu["d"], saved["d.w_0_moment2_0"], atol=0)
    with pytest.raises(ValueError, match="b1 and b2 are not the run's"):
        interop.from_paddle(saved, optax_ext.adamw(0.01, per_leaf_count=True), params, names=names)
    with pytest.raises(ValueError, match=r"lacks a.w_0_moment2_max"):
        interop.from_paddle(saved, optax_ext.adamw(0.01, amsgrad=True), params, names=names)


def test_paddle_adadelta_and_masters():
    saved, params, names = paddle_dict("paddle_adadelta")
    saved = {key.replace(".w_0_", ".w_0_fp32_master_0_"): x for key, x in saved.items()}
    saved["master_weights"] = {names[leaf]: np.asarray(x) for leaf, x in params.items()}
    state = interop.from_paddle(
        saved, optax_ext.adadelta(), optax.tree.cast(params, "bfloat16"), names=names
    )
    assert state.count == 30
    assert_identical(state.master, params)
    assert_close(state.e_x["e"], saved["e.w_0_fp32_master_0__avg_squared_update_0"], atol=0)


SCHEDULE = optax.linear_schedule(0.1, 0.01, 6)
LABELS = dict(kernel=0, bias=1)
CHAINS = {
    "chain": lambda lib: optax.chain(
        optax.trace(0.5),
        optax.clip(1.0),
        lib.adamw(SCHEDULE, weight_decay=0.1, mask=dict(kernel=True, bias=False)),
    ),
    "inject": lambda lib: optax.inject_hyperparams(lib.adam)(SCHEDULE),
    "partition": lambda lib: optax.partition({0: lib.adam(0.1), 1: lib.adadelta(1.0)}, LABELS),
    "adadelta": lambda lib: lib.adadelta(SCHEDULE),
    "MultiSteps": lambda lib: optax.MultiSteps(lib.adam(SCHEDULE), 4),
    "amsgrad": lambda lib: (
        optax.amsgrad(0.1) if lib is optax else lib.adam(0.1, amsgrad=True, convention="optax")
    ),
    "flat": lambda lib: (
        lib.adam(SCHEDULE)
        if lib is optax_ext
        else optax.chain(
            optax.identity(), optax.scale_by_adam(), optax.scale_by_learning_rate(SCHEDULE)
        )
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_an_optax_run_continues_here_and_goes_back(name):
    theirs, ours, start = CHAINS[name](optax), CHAINS[name](optax_ext), random_tree(SHAPES)
    params, state = train(theirs, start, STEPS[:2])
    params, state = train(ours, params, STEPS[2:5], state=interop.from_optax(state, ours, params))
    params, _ = train(
        theirs, params, STEPS[5:], state=interop.to_optax(state, ours, theirs, params)
    )
    assert_close(params, train(theirs, start, STEPS)[0], atol=1e-5)


def test_impossible_continuations_say_so():
    params, ours = random_tree(SHAPES), optax_ext.adam(0.1, amsgrad=True)
    like_optax = optax_ext.adam(0.1, amsgrad=True, convention="optax")
    for attempt in (
        lambda: interop.from_optax(optax.amsgrad(0.1).init(params), ours, params),
        lambda: interop.to_optax(ours.init(params), ours, optax.amsgrad(0.1), params),
        lambda: interop.convert(ours.init(params), ours, like_optax, params),
    ):
        with pytest.raises(ValueError, match=r"AMSGrad maximum.*No exact continuation"):
            attempt()
    with pytest.raises(ValueError, match=r"extra .trace"):
        interop.from_optax(
            optax.chain(optax.trace(0.5), optax.adam(0.1)).init(params), optax_ext.adam(0.1), params
        )
    with pytest.raises(ValueError, match=r"mu of kernel has shape \(64, 65\)"):
        interop.from_optax(
            optax.adam(0.1).init(params), optax_ext.adam(0.1), dict(params, kernel=jnp.ones(2))
        )


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict(master_weights="int16"), 2e-6),
        (dict(convention="paddle", per_leaf_count=True), 2e-6),
        (EIGHT_BYTES, 3e-4),
        (FIVE_BYTES, 4e-3),
    ],
    ids=str,
)
def test_converting_there_and_back_keeps_the_run(options, tolerance):
    old, new, start = (
        optax_ext.adam(0.01),
        optax_ext.adam(0.01, **options),
        random_tree(SHAPES, "bfloat16", scale=0.1),
    )
    params, state = train(old, start, STEPS[:3])
    state = interop.convert(state, old, new, params)
    assert types(state) == types(new.init(params))
    params, state = train(new, params, STEPS[3:], state=state)
    state = interop.convert(state, new, old, params)
    assert state.count == 6
    assert_close(state.master, train(old, start, STEPS)[1].master, rtol=0, atol=tolerance)


@pytest.mark.parametrize("convention", ["torch", "optax"])
def test_amsgrad_can_be_switched_on_and_off(convention):
    old, new = optax_ext.adam(0.1), optax_ext.adam(0.1, amsgrad=True, convention=convention)
    params, state = train(old, random_tree(SHAPES), STEPS[:2])
    switched = interop.convert(state, old, new, params)
    assert_identical(switched.nu_max, state.nu)
    assert_identical(interop.convert(switched, new, old, params), state)


def beside_optax(tx):
    return optax.partition({"a": optax.adam(0.1), "b": tx}, {"a": "a", "b": "b"})


def test_a_neighbouring_optax_optimizer_keeps_its_moments():
    params = random_tree({"a": (3,), "b": (3,)})
    plain, ours = beside_optax(optax.adam(0.1)), beside_optax(optax_ext.adam(0.1))
    narrow = beside_optax(optax_ext.adam(0.1, state_dtype="bfloat16"))
    _, before = train(plain, params, [params] * 2, "update")
    state = interop.convert(interop.from_optax(before, ours, params), ours, narrow, params)
    for after in (state, interop.to_optax(state, narrow, plain, params)):
        assert_identical(after.inner_states["a"], before.inner_states["a"])
    assert state.inner_states["b"].inner_state.count == 2


def test_leaves_whose_names_print_alike_keep_their_own_moments():
    params = {"a/b": jnp.ones(2), "a": {"b": 2 * jnp.ones(2)}}
    _, (adam, _) = _, before = train(optax.adam(0.1), params, [params], "update")
    state = interop.from_optax(before, optax_ext.adam(0.1), params)
    assert_identical(state.mu, adam.mu)
    template = {"state": {}, "param_groups": [{"params": [0, 1]}]}
    hand_over = functools.partial(interop.to_torch, state, optax_ext.adam(0.1), params, template)
    assert_close(
        hand_over(names={("a/b",): 0, ("a", "b"): 1})["state"][1]["exp_avg"], adam.mu["a"]["b"]
    )
    with pytest.raises(ValueError, match="Pass that tuple"):
        hand_over(names={"a/b": 0})


def moments(value):
    return {"step": 3, "exp_avg": np.full(2, value), "exp_avg_sq": np.ones(2)}


@pytest.mark.parametrize(
    "saved",
    [
        {
            "state": {0: moments(1.0), 1: moments(0.0)},
            "param_groups": [{"params": [0, 1], "param_names": ["1", "0"]}],
        },
        {"state": {"1": moments(1.0), "0": moments(0.0)}, "param_groups": [{"params": ["1", "0"]}]},
        {"state": {1: moments(1.0)}, "param_groups": [{"params": [0, 1, 2]}]},
    ],
    ids=["named by digits", "keyed by names", "frozen"],
)
def test_pytorch_parameters_are_found_by_name_and_may_lack_state(saved):
    params = [jnp.ones(2), jnp.ones(2)]
    state = interop.from_torch(saved, optax_ext.adam(0.1), params)
    assert_close(state.mu, [np.zeros(2), np.ones(2)])
    assert state.count == 3


def test_a_distributed_checkpoint_is_read_and_written_by_name():
    params, tx = {"dense": {"bias": jnp.ones(2)}}, optax_ext.adam(0.1)
    saved = {"state": {"dense.bias": moments(0.5)}, "param_groups": [{"params": ["dense.bias"]}]}
    assert_close(
        interop.to_torch(interop.from_torch(saved, tx, params), tx, params, saved)["state"],
        saved["state"],
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "steps"), [(1.0, 1), (1.0, 5), (1e-3, 5), (1e-3, 300), (9.0, 3)])
def test_adamaxs_state_is_refused_and_adams_is_not(scale, steps):
    params = random_tree({"w": (64,)})
    gradients = [random_tree({"w": (64,)}, seed=seed, scale=scale) for seed in range(steps)]
    adam, adamax = (
        train(f(0.1), params, gradients, "update")[1] for f in (optax.adam, optax.adamax)
    )
    assert interop.from_optax(adam, optax_ext.adam(0.1), params).count == steps
    with pytest.raises(ValueError, match="Adamax"):
        interop.from_optax(adamax, optax_ext.adam(0.1), params)


def test_a_field_named_value_keeps_its_name():
    attention = collections.namedtuple("Attention", "query value")
    params, tx = {"attn": attention(jnp.ones(2), jnp.ones(2))}, optax_ext.adam(0.1)
    entries = [{"step": 1, "exp_avg": np.full(2, x), "exp_avg_sq": np.ones(2)} for x in (1.0, 2.0)]
    group = {"params": [0, 1], "param_names": ["attn.query", "attn.value"]}
    state = interop.from_torch(
        {"state": dict(enumerate(entries)), "param_groups": [group]}, tx, params
    )
    assert (state.mu["attn"].query[0], state.mu["attn"].value[0]) == (1, 2)
