"""`muon`: one guard, and behind it two transformations that each take their own leaves.

`momentum` is the plain one for the matrices, which runs under `fuse`. `sharing` spreads their
orthogonalisation over the devices, and `newton_schulz` does it for one matrix.
"""
