"""Speed, side by side with the peers. docs/performance.md has the method and the figures."""
