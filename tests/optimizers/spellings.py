"""Small layers, each written in several ways that compute the same."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.numpy import einsum, tanh

from optax_ext import Matrix

WIDTH, EXPERTS, HIDDEN, HEADS, RANK = 8, 3, 12, 2, 4
PLAIN, STACK = Matrix(0, 1), Matrix(1, 2)


class Layer(NamedTuple):
    weights: dict[str, tuple[tuple[int, ...], Any]]
    """The shape and the right mark of each."""
    spellings: dict[str, Any]
    """Each takes rows of `WIDTH` features, and the weights by keyword."""


def routed(spelling):
    """Hands a spelling the gates of the two best experts, for all experts and for those alone."""

    def layer(x, router, **weights):
        best, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        gates = einsum("tk,tke->te", best, jax.nn.one_hot(chosen, EXPERTS))
        return spelling(x, gates, (best, chosen), **weights)

    return layer


def dense(x, gates, _, up, down):
    return einsum("te,tef,efd->td", gates, tanh(einsum("td,edf->tef", x, up)), down)


def gated_in_between(x, gates, _, up, down):
    return einsum("tef,efd->td", tanh(einsum("td,edf->tef", x, up)) * gates[..., None], down)


def gated_at_the_end(x, gates, _, up, down):
    return (tanh(x @ up) @ down * gates.T[..., None]).sum(0)


def flattened(x, gates, _, up, down):
    hidden = tanh(x @ up.swapaxes(0, 1).reshape(WIDTH, -1)).reshape(len(x), EXPERTS, HIDDEN)
    return (hidden * gates[..., None]).reshape(len(x), -1) @ down.reshape(-1, WIDTH)


def mapped(x, gates, _, up, down):
    return einsum("te,etd->td", gates, jax.vmap(lambda up, down: tanh(x @ up) @ down)(up, down))


def scanned(x, gates, _, up, down):
    return einsum("te,etd->td", gates, lax.map(lambda w: tanh(x @ w[0]) @ w[1], (up, down)))


def looped(x, gates, _, up, down):
    return sum(gates[:, [i]] * (tanh(x @ up[i]) @ down[i]) for i in range(EXPERTS))


def half_looped(x, gates, _, up, down):
    return sum(gates[:, i, None] * (h @ down[i]) for i, h in enumerate(tanh(x @ up)))


def gathered(x, _, choice, up, down):
    best, chosen = choice
    hidden = tanh(einsum("td,tkdf->tkf", x, up[chosen]))
    return einsum("tk,tkf,tkfd->td", best, hidden, down[chosen])


def gathered_for_each_row(x, _, choice, up, down):
    def row(x, best, chosen):
        return sum(best[k] * (tanh(x @ up[chosen[k]]) @ down[chosen[k]]) for k in range(2))

    return jax.vmap(row)(x, *choice)


def gathered_by_a_product(x, _, choice, up, down):
    best, chosen = choice
    up, down = (einsum("tke,eio->tkio", jax.nn.one_hot(chosen, EXPERTS), w) for w in (up, down))
    return einsum("tk,tkf,tkfd->td", best, tanh(einsum("td,tkdf->tkf", x, up)), down)


def picked_afterwards(x, _, choice, up, down):
    best, chosen = choice
    hidden = jnp.take_along_axis(einsum("td,edf->tef", x, up), chosen[..., None], axis=1)
    return einsum("tk,tkf,tkfd->td", best, tanh(hidden), down[chosen])


def dispatched(x, gates, _, up, down):
    slots = (gates > 0)[..., None] * jnp.eye(len(x))[:, None]
    hidden = tanh(einsum("ecd,edf->ecf", einsum("tec,td->ecd", slots, x), up))
    return einsum("tec,ecd->td", slots * gates[..., None], einsum("ecf,efd->ecd", hidden, down))


def dispatched_and_combined_at_once(x, gates, _, up, down):
    slots = (gates > 0)[..., None] * jnp.eye(len(x))[:, None]
    hidden = tanh(einsum("ecd,edf->ecf", einsum("tec,td->ecd", slots, x), up))
    return einsum("tef,efd->td", einsum("tec,ecf->tef", slots * gates[..., None], hidden), down)


def ragged(x, _, choice, up, down):
    best, chosen = (each.ravel() for each in choice)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=EXPERTS)
    rows = lax.ragged_dot(tanh(lax.ragged_dot(x[order // 2], up, sizes)), down, sizes)
    return jnp.zeros_like(x).at[order // 2].add(rows * best[order, None])


EXPERT_SPELLINGS = (
    *(dense, gated_in_between, gated_at_the_end, flattened, mapped, scanned, looped, half_looped),
    *(gathered, gathered_for_each_row, gathered_by_a_product, picked_afterwards, dispatched),
    *(dispatched_and_combined_at_once, ragged),
)


def in_pytorchs_layout(spelling):
    return lambda x, *gates, up, down: spelling(x, *gates, up.mT, down.mT)


ONE_MATRIX_EACH = {
    "at once": lambda x, g, _, w: einsum("te,td,edf->tf", g, x, w),
    "results first": lambda x, g, _, w: einsum("te,tef->tf", g, einsum("td,edf->tef", x, w)),
    "inputs first": lambda x, g, _, w: einsum("ted,edf->tf", g[..., None] * x[:, None], w),
    "weights first": lambda x, g, _, w: einsum("td,tdf->tf", x, einsum("te,edf->tdf", g, w)),
    "weights summed": lambda x, g, _, w: einsum(
        "td,tdf->tf", x, (g[..., None, None] * w[None]).sum(1)
    ),
    "results summed": lambda x, g, _, w: (g.T[..., None] * (x @ w)).sum(0),
}


def attend(q, k, v):
    return einsum("hts,shk->thk", jax.nn.softmax(einsum("thk,shk->hts", q, k)), v)


def heads_by_einsum(x, q, k, v, out, gate):
    y = attend(*(einsum("td,hdk->thk", x, w) for w in (q, k, v)))
    return einsum("thk,hkd->td", y * jax.nn.sigmoid(x @ gate)[..., None], out)


def heads_of_jax(x, q, k, v, out, gate):
    y = jax.nn.dot_product_attention(*((x @ w).swapaxes(0, 1) for w in (q, k, v)), scale=1.0)
    return einsum("th,thk,hkd->td", jax.nn.sigmoid(x @ gate), y, out)


def heads_flattened(x, q, k, v, out, gate):
    flat = (x @ w.swapaxes(0, 1).reshape(WIDTH, -1) for w in (q, k, v))
    y = attend(*(each.reshape(len(x), HEADS, -1) for each in flat))
    return (y * jax.nn.sigmoid(x @ gate)[..., None]).reshape(len(x), -1) @ out.reshape(-1, WIDTH)


def heads_mapped(x, q, k, v, out, gate):
    def head(q, k, v, out, gate):
        return (jax.nn.softmax(x @ q @ (x @ k).T) @ (x @ v) * gate[:, None]) @ out

    return jax.vmap(head)(q, k, v, out, jax.nn.sigmoid(x @ gate).T).sum(0)


ADAPTERS = {
    "apart": lambda x, w, a, b: x @ w + x @ a @ b,
    "merged": lambda x, w, a, b: x @ (w + a @ b),
    "half merged": lambda x, w, a, b: x @ w + x @ (2 * a @ b / 2),
    "on the left": lambda x, w, a, b: ((w.T + b.T @ a.T) @ x.T).T,
    "at once": lambda x, w, a, b: x @ w + einsum("td,dr,rf->tf", x, a, b),
    "for each row": lambda x, w, a, b: jax.vmap(lambda x: (w + a @ b).T @ x)(x),
    "side by side": lambda x, w, a, b: x @ jnp.hstack([w, a]) @ jnp.vstack([jnp.eye(WIDTH), b]),
}
THREE_FACTORS = {
    "in turn": lambda x, u, s, v: x @ u @ s @ v,
    "from the left": lambda x, u, s, v: x @ (u @ s @ v),
    "from the right": lambda x, u, s, v: x @ (u @ (s @ v)),
    "in part": lambda x, u, s, v: x @ u @ (s @ v),
}


def normalised(w):
    return w / jnp.linalg.norm(w, axis=0, keepdims=True)


NORMALISED_ADAPTERS = {
    "merged": lambda x, w, a, b: x @ normalised(w + a @ b),
    "apart": lambda x, w, a, b: (
        (x @ w + x @ a @ b) / jnp.linalg.norm(w + a @ b, axis=0, keepdims=True)
    ),
}


def convolved(x, kernel):
    return lax.conv_general_dilated(
        x[None], kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )[0]


CONVOLUTIONS = {
    "scanned": lambda x, w: tanh(lax.map(lambda w: convolved(x, w), w)).mean(0),
    "looped": lambda x, w: sum(tanh(convolved(x, each)) for each in w) / len(w),
    "mapped": lambda x, w: tanh(jax.vmap(convolved, (None, 0))(x, w)).mean(0),
    "mapped with its input": lambda x, w: tanh(
        jax.vmap(convolved)(jnp.stack([x] * len(w)), w)
    ).mean(0),
    "mapped along its last axis": lambda x, w: tanh(
        jax.vmap(convolved, (None, 3))(x, jnp.moveaxis(w, 0, 3))
    ).mean(0),
}


def masks(x):
    return x[:, :, None] * x[:, None] > 0


MASKED = {
    "multiplied": lambda x, w: einsum("td,tdf->tf", x, w[None] * masks(x)),
    "chosen": lambda x, w: einsum("td,tdf->tf", x, jnp.where(masks(x), w, 0)),
    "mapped": lambda x, w: jax.vmap(lambda x, mask: x @ (w * mask))(x, masks(x)),
    "scanned": lambda x, w: lax.map(lambda row: row[0] @ (w * row[1]), (x, masks(x))),
    "by einsum": lambda x, w: einsum("td,tdf->tf", x, einsum("df,tdf->tdf", w, 1.0 * masks(x))),
}


def in_blocks(w):
    blocks = w.reshape(-1, 16)
    scales = jnp.abs(blocks).max(1, keepdims=True) / 7
    return (jnp.clip(jnp.round(blocks / scales), -7, 7) * scales).reshape(w.shape)


def straight_through(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda w: (function(w), None), lambda _, cotangent: (cotangent,))
    return wrapped


@jax.custom_vjp
def quantised_product(x, w):
    return x @ in_blocks(w).T


quantised_product.defvjp(
    lambda x, w: (quantised_product(x, w), (x, w)),
    lambda saved, cotangent: (cotangent @ in_blocks(saved[1]), cotangent.T @ saved[0]),
)
QUANTISED = {
    "stop_gradient": lambda x, w: x @ (w + lax.stop_gradient(in_blocks(w) - w)).T,
    "the weight's own derivative": lambda x, w: x @ straight_through(in_blocks)(w).T,
    "the product's own derivative": quantised_product,
}

_ROUTER = {"router": ((WIDTH, EXPERTS), PLAIN)}
_SQUARE = {"w": ((WIDTH, WIDTH), PLAIN)}
_ADAPTER = _SQUARE | {"a": ((WIDTH, RANK), PLAIN), "b": ((RANK, WIDTH), PLAIN)}
_UP, _DOWN = (EXPERTS, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
LAYERS = {
    "experts": Layer(
        _ROUTER | {"up": (_UP, STACK), "down": (_DOWN, STACK)},
        {x.__name__: routed(x) for x in EXPERT_SPELLINGS},
    ),
    "experts in PyTorch's layout": Layer(
        _ROUTER | {"up": (_DOWN, Matrix(2, 1)), "down": (_UP, Matrix(2, 1))},
        {x.__name__: routed(in_pytorchs_layout(x)) for x in (dense, flattened, gathered, mapped)},
    ),
    "experts of one matrix": Layer(
        _ROUTER | {"w": ((EXPERTS, WIDTH, WIDTH), STACK)},
        {name: routed(x) for name, x in ONE_MATRIX_EACH.items()},
    ),
    "gated heads": Layer(
        dict.fromkeys("qkv", ((HEADS, WIDTH, RANK), Matrix(1, (0, 2))))
        | {"out": ((HEADS, RANK, WIDTH), Matrix((0, 1), 2)), "gate": ((WIDTH, HEADS), PLAIN)},
        {x.__name__: x for x in (heads_by_einsum, heads_of_jax, heads_flattened, heads_mapped)},
    ),
    "adapter": Layer(_ADAPTER, ADAPTERS),
    "normalised adapter": Layer(_ADAPTER, NORMALISED_ADAPTERS),
    "three factors": Layer(
        {"u": ((WIDTH, RANK), PLAIN), "s": ((RANK, 6), PLAIN), "v": ((6, WIDTH), PLAIN)},
        THREE_FACTORS,
    ),
    "convolutions": Layer({"w": ((5, 3, WIDTH, WIDTH), Matrix((1, 2), 3))}, CONVOLUTIONS),
    "masked for each row": Layer(_SQUARE, MASKED),
    "quantised": Layer({"w": ((WIDTH, WIDTH), Matrix(1, 0))}, QUANTISED),
}
