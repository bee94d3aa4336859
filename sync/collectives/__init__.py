"""Collectives for compiled code: a lone process's, those through host memory, and those on the devices."""

from .base import FAILED, Collectives, scaled

__all__ = ["FAILED", "Collectives", "scaled"]
