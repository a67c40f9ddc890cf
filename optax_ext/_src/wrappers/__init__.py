"""Transformations that wrap another one."""
