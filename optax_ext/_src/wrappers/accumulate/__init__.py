"""`accumulate`: its `sums` of gradients, and the `window` that counts them."""
