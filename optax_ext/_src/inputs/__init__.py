"""The user's trees, boxes and arguments, and their checks."""
