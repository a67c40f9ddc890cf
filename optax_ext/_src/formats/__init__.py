"""One file for each storage format. `storage` says which of them a leaf gets."""
