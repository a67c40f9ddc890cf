"""The optimizers: the hand-written rules, `fuse` and `muon`."""
