"""Runs the GPU compiler's PTX on the CPU, inside the program that it was compiled for.

`program` swaps each kernel call for `threads`, which steps through the code that `text` parses.
It notices accesses that are out of bounds or misaligned, and races between thread blocks. It does
not model ptxas, timing or races inside a block, and knows only the instructions that it has met.
"""
