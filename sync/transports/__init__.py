"""The ways in which ranks sum a flat vector: through host memory, or by XLA on their devices."""
