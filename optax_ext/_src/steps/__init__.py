"""Whole steps of any transformation, and what can be learnt about them."""
