"""Drivers run an agent's rounds. None of them knows which agent it runs."""
