"""Ranks and flat buffers: who is in the job, where each rank runs, and how they exchange data."""

from .job import World, world
from .waiting import RankError

__all__ = ["RankError", "World", "world"]
