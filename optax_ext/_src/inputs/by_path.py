"""`by_path`: an option for each leaf, chosen by the leaf's name."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import jax
import optax

from optax_ext._src.inputs.trees import Leaf, PyTree, Tree


def _all_names(params: PyTree) -> list[str]:
    """With those of the leaves that `optax.masked` or `optax.partition` hides."""
    shown = jax.tree.map(lambda _: 0, params, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    return list(map(str, Tree.of(shown).names))


def _check_matches(pattern: str, names: Sequence[str]) -> None:
    if names and not any(fnmatchcase(name, pattern) for name in names):
        nearest = difflib.get_close_matches(pattern, names, cutoff=0)
        raise ValueError(
            f"by_path has the pattern {pattern!r}, which matches no leaf. A pattern has to match a "
            f"whole name, such as {', '.join(map(repr, nearest))}. Correct it, or leave it out."
        )


def by_path(patterns: Mapping[str, Leaf], default: Leaf = None) -> Callable[[PyTree], PyTree]:
    """Makes a function of the parameters that gives each leaf a value by its name.

    Pass it as `given`, `matrices`, `mask`, `lr_scale` or `state_dtype`. A leaf's name is its keys,
    joined by slashes, such as "layers/0/bias". A pattern that matches no leaf is an error.

    Args:
        patterns: Values by shell-style patterns. A leaf gets that of the first one that matches its
            whole name. `*` matches anything, slashes too.
        default: The value of the other leaves. None leaves them as they are without the option,
            except in a `mask`, which needs True or False.

    Examples:
        >>> import optax_ext
        >>> mask = optax_ext.by_path({"*/bias": False}, default=True)
        >>> mask({"layers": [{"kernel": 1.0, "bias": 0.0}]})
        {'layers': [{'bias': False, 'kernel': True}]}
    """
    if not isinstance(patterns, Mapping) or not all(isinstance(x, str) for x in patterns):
        raise TypeError(
            f"by_path got {patterns!r}. Pass a dict whose keys are patterns, such as "
            '{"*/bias": False}.'
        )
    patterns = dict(patterns)

    def value_of(name: str) -> Leaf:
        return next((x for pattern, x in patterns.items() if fnmatchcase(name, pattern)), default)

    def values(params: PyTree) -> PyTree:
        tree, names = Tree.of(params), _all_names(params)
        for pattern in patterns:
            _check_matches(pattern, names)
        present = (position for position, x in enumerate(tree.leaves) if x is not None)
        return tree.filled({position: value_of(str(tree.names[position])) for position in present})

    return values
