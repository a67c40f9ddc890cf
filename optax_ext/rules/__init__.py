"""One file for each update rule. Private: use the names that `optax_ext` exports."""
