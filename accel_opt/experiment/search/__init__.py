"""Adaptive search: which settings a sweep tries next, and which it gives up."""
