"""The four ways to run a task, their common interface, and the pieces that they share."""
