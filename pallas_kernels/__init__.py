"""Runs an elementwise body over a list of arrays, in place, on GPU, TPU or through XLA.

This package serves `optax_ext` and has no public interface of its own.
"""
