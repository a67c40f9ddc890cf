"""Reaches this library's transformations inside any Optax chain."""
