"""Transformations that wrap another one. Private: use the names that `optax_ext` exports."""
