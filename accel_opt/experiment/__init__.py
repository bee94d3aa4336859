"""Runs: their config, their loop, and their folder."""
