"""`value_and_step`: updates each layer as soon as the backward pass has its gradient.

`training_graph` records the ordinary step, in which the primitive stands for the jobs. `plan`
decides which of them can run early. `execution` then runs the graph again: `loop` rebuilds a scan
with its jobs inside, and all else runs as it was traced, twice if a job waits for the norm.
"""
