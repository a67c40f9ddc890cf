"""Stores states as an earlier release does. Run it in a checkout of that release:

    PYTHONPATH=. python record_with_a_release.py FOLDER COMMIT NAME...

It pickles the stored states of these names. For "nnx", it stores the runs of `tests.stored_nnx`.
"""

import pickle
import runpy
import sys
from pathlib import Path

import jax
from flax import serialization

if __name__ == "__main__":
    from tests.stored_states import OPTIMIZERS, tree  # This is where those releases have it.

    folder, commit, *names = sys.argv[1:]
    for name in names:
        if name == "nnx":
            runpy.run_path(str(Path(__file__).parents[1] / "state" / "stored_nnx.py"))["store"](
                Path(folder)
            )
            continue
        fresh = {"params": tree(0), "state": OPTIMIZERS[name]().init(tree(0))}
        data = serialization.msgpack_restore((Path(folder) / f"{name}.msgpack").read_bytes())
        saved = jax.device_get(serialization.from_state_dict(fresh, data["saved"]))
        (Path(folder) / f"{name}.{commit}.pickle").write_bytes(pickle.dumps(saved))
