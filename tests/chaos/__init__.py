"""Trials that harm real runs, and check what is left. `scripts/chaos` runs many, and test_quick.py a few."""
