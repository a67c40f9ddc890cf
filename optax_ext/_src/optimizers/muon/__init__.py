"""`muon`: one guard, and behind it two transformations that each take their own leaves.

`momentum` is the one for the leaves that `matrices` marks. `sharing` spreads their
orthogonalisation over the devices, and `newton_schulz` does it for one matrix. `matrices_of` finds
the marks.
"""
