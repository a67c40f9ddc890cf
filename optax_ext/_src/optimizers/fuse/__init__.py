"""`fuse`: this library's kernels, master weights and guards for any Optax transformation.

`call` runs one update. It traces `tx.update` as an `update_graph`, cuts each leaf's elementwise
`tail` out of that as a `program`, and hands it to the driver through `leaves`. XLA does the rest.
"""
