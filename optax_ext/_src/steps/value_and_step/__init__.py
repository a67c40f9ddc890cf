"""`value_and_step`: updates each stacked layer inside the backward scan.

`trace` records the ordinary step, in which the primitive stands for the jobs. `plan` finds the
jobs whose gradient comes straight from a scan, and `loop` rebuilds that scan with the jobs inside
it. `execution` then runs everything else as it was traced.
"""
