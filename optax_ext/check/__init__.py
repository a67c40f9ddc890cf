"""A self-check of the kernels on this machine. Run it with `python -m optax_ext.check`."""
