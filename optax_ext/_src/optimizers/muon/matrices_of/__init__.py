"""`matrices_of`: reads from the trace of a loss which weights are hidden matrices.

`reader` goes through the trace with a `Value` in place of each array, and records each product that
uses a weight. `moves` says where an operation puts the axes of its operand. `api` then judges.
"""
