"""From plans to new arrays."""
