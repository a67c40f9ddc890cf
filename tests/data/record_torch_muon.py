"""Records a run of `torch.optim.Muon` beside AdamW. Run: python -m tests.data.record_torch_muon"""

from pathlib import Path

import numpy as np

from tests.helpers import random_tree

SHAPES = {"stack": (3, 32, 96), "tall": (96, 32), "square": (16, 16), "norms": (3, 32)}


def main():
    import torch

    def tensors(tree):
        arrays = {"tall": tree["tall"].T, "square": tree["square"].T, "norms": tree["norms"]}
        return {name: torch.tensor(np.array(x)) for name, x in arrays.items()}

    params = tensors(random_tree(SHAPES, scale=0.1))
    muon = torch.optim.Muon([params["tall"], params["square"]], lr=0.02, weight_decay=0.1)
    adamw = torch.optim.AdamW([params["norms"]], lr=0.02, weight_decay=0.1)
    record = {}
    for step in range(1, 21):
        for name, grad in tensors(random_tree(SHAPES, seed=step)).items():
            params[name].grad = grad
        muon.step()
        adamw.step()
        if step % 10 == 0:
            record |= {f"after {step}/{name}": x.clone() for name, x in params.items()}
        if step == 10:
            state = muon.state_dict()["state"]
            record |= {f"momentum/{i}": x["momentum_buffer"].clone() for i, x in state.items()}
            moments = adamw.state_dict()["state"][0]
            record |= {name: moments[name].clone() for name in ("exp_avg", "exp_avg_sq")}
    np.savez(Path(__file__).with_name("torch_muon.npz"), **record)


if __name__ == "__main__":
    main()
