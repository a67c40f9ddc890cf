"""One file for each storage format. Private, and independent of the rules."""
