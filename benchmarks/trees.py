"""The shapes of the parameter trees that are measured, and their values."""

import numpy as np

Shapes = list[tuple[int, ...]]

_GPT2_BLOCK: Shapes = [
    (768, 2304),
    (2304,),
    (768, 768),
    (768, 3072),
    (3072,),
    (3072, 768),
    *[(768,)] * 6,
]
_LLAMA_BLOCK: Shapes = [*[(2048, 2048), (2048, 512), (2048, 8192), (2048,)] * 2, (8192, 2048)]

GPT2: Shapes = [(50257, 768), (1024, 768), *_GPT2_BLOCK * 12, (768,), (768,)]
GPT2_THREE_BLOCKS: Shapes = _GPT2_BLOCK * 3
"""Small enough for L-BFGS, which keeps 20 copies of the parameters."""
LLAMA_SIX_BLOCKS: Shapes = _LLAMA_BLOCK * 6
"""Of Llama 1B. The state of all contenders has to fit one GPU together."""
SMALL_LEAVES: Shapes = [(64, 64), (64,)] * 500
RAGGED_LEAF: Shapes = [(768, 50257)]
"""Its rows end within a block."""
TABLE: Shapes = [(1_000_000, 64)]
GPT2_LAYER_MATRICES: Shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]


def random_values(size: int, seed: int) -> np.ndarray:
    """Those that fill an array of this size, if they are repeated."""
    return np.random.default_rng(seed).normal(0, 0.02, min(size, 2**16 + 1))
