"""Chooses a backend for each task once JAX lowers the step, and checks that it can be trusted."""
