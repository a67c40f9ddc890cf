"""Packs a step's scalars into one array, so that one launch prepares them for every kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tasks.task import ENABLED, LAYER, Scalars


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScalarTable:
    """32-bit words, and for each scalar its name, offset, whether it is per task and is a float."""

    words: jax.Array
    entries: tuple[tuple[str, int, bool, bool], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, scalars: Scalars) -> "ScalarTable":
        words, entries, offset = [], [], 0
        for name, value in sorted(scalars.items()):
            is_float = bool(jnp.issubdtype(value.dtype, jnp.floating))
            word = value.astype(jnp.float32).view(jnp.int32) if is_float else value
            words.append(word.astype(jnp.int32).ravel())
            entries.append((name, offset, value.ndim == 1, is_float))
            offset += value.size
        return cls(jnp.concatenate(words) if words else jnp.zeros(1, jnp.int32), tuple(entries))

    def read(self, words: Any, number: jax.Array | int) -> Scalars:
        """The scalars of one task, from this table's words or a kernel's reference to them."""
        scalars = {}
        for name, offset, per_task, is_float in self.entries:
            if name == ENABLED:
                continue
            word = words[offset + number if per_task else offset]
            scalars[name] = lax.bitcast_convert_type(word, jnp.float32) if is_float else word
        return scalars

    def _word(self, words: Any, wanted: str) -> Any:
        offsets = [offset for name, offset, *_ in self.entries if name == wanted]
        return words[offsets[0]] if offsets else None

    def is_enabled(self, words: Any) -> Any:
        word = self._word(words, ENABLED)
        return True if word is None else word != 0

    def layer(self, words: Any) -> Any:
        return self._word(words, LAYER)

    def example(self) -> Scalars:
        """Scalars of the types that a kernel sees."""
        return jax.eval_shape(lambda words: self.read(words, 0), self.words)
