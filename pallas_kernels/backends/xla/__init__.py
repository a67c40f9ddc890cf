"""Plain array operations, which run wherever no kernel does."""
