"""One file for each update rule, and the optimizer that runs any of them."""
