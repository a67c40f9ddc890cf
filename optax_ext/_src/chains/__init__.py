"""Our transformations within a user's chain, and any chain within ours."""
