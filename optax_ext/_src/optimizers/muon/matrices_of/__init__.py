"""`matrices_of`: reads from the trace of a loss which weights are hidden matrices.

`reader` goes through the trace with a `Value` in place of each array, and `moves` says where an
operation puts the axes of its operands. `products` decides which operand of a product is a weight,
and `uses` records its inputs and outputs. `groups` tells experts from heads. `api` then judges.
"""
