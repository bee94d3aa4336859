"""Reinforcement learning on the optimizers: losses, replay, environments and agents."""
