"""Central stores: one copy of a few flat vectors, which workers update without waiting for each other."""

from .ledger import Ledger
from .store import Counts, Push, Reply, Schema, Staleness, Store, StoreError

__all__ = ["Counts", "Ledger", "Push", "Reply", "Schema", "Staleness", "Store", "StoreError"]
