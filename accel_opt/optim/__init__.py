"""Optimizers: a kind of step, an update rule and a strategy, over one flat vector."""
