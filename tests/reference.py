"""The update rules as the papers and frameworks give them, in float64 NumPy but for Muon."""

import jax.numpy as jnp
import numpy as np
import optax


def adam(
    p,
    gradients,
    lr,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    *,
    l2=0.0,
    decay=0.0,
    amsgrad=False,
    nesterov=False,
    maximize=False,
):
    p = np.asarray(p, np.float64)
    m = v = largest = np.zeros_like(p)
    for t, g in enumerate(gradients, 1):
        g = np.asarray(g, np.float64) * (-1 if maximize else 1) + l2 * p
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        largest = np.maximum(largest, v)
        top = m / (1 - b1**t)
        if nesterov:
            top = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        bottom = np.sqrt((largest if amsgrad else v) / (1 - b2**t)) + eps
        p = p * (1 - lr * decay) - lr * top / bottom
    return p


def adadelta(p, gradients, lr=1.0, rho=0.9, eps=1e-6, *, l2=0.0, maximize=False):
    p = np.asarray(p, np.float64)
    a = u = np.zeros_like(p)
    for g in gradients:
        g = np.asarray(g, np.float64) * (-1 if maximize else 1) + l2 * p
        a = rho * a + (1 - rho) * g**2
        d = g * np.sqrt(u + eps) / np.sqrt(a + eps)
        u = rho * u + (1 - rho) * d**2
        p = p - lr * d
    return p


def muon(lr, momentum=0.95, sections=1):
    """For matrices in the last two axes, as an Optax transformation."""

    def orthogonalised(x):
        x = x / jnp.maximum(jnp.linalg.norm(x, axis=(-2, -1), keepdims=True), 1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return -lr * max(1, x.shape[-1] / x.shape[-2]) ** 0.5 * x

    def by_section(x, _):
        return jnp.concatenate(list(map(orthogonalised, jnp.split(x, sections, -1))), -1)

    orthogonalise = optax.stateless_with_tree_map(by_section)
    return optax.chain(optax.trace(momentum, nesterov=True), orthogonalise)
