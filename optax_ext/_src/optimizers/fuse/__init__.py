"""`fuse`: this library's kernels, master weights and guards for any Optax transformation.

`call` runs one update. It makes a `trace` of `tx.update`, cuts each leaf's elementwise `tail` out
of that as a `program`, and hands it to the driver through `leaves`. XLA computes the rest.
"""
