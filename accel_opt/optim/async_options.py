"""The options of asynchronous training, checked. Workers and the store both follow them."""

import copy
import dataclasses
import os
from typing import Self

from accel_opt import _checks
from accel_opt.sync.stores import Ledger
from accel_opt.sync.stores.access import endpoint
from accel_opt.sync.stores.membership import STORES


@dataclasses.dataclass(frozen=True)
class AsyncOptions:
    """``Async`` describes them."""

    n_update_chunks: int = 3
    _: dataclasses.KW_ONLY
    store: str = "auto"
    max_staleness: int | None = None
    sync_period: int | None = None
    elastic_period: int | None = None
    elastic_alpha: float = 0.1
    connect: str | None = None
    keys: str | os.PathLike[str] | None = None
    label: str = ""
    _ledger: Ledger = dataclasses.field(default=Ledger(), init=False, repr=False)

    def _with_ledger(self, ledger: Ledger) -> Self:
        """For a run, whose workers pool more than their steps."""
        options = copy.copy(self)
        object.__setattr__(options, "_ledger", ledger)
        return options

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_update_chunks", _checks.count("n_update_chunks", self.n_update_chunks))
        for name, least in (("max_staleness", 0), ("sync_period", 1), ("elastic_period", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _checks.count(name, getattr(self, name), least=least))
        object.__setattr__(
            self, "elastic_alpha", _checks.real("elastic_alpha", self.elastic_alpha, positive=True, below=1)
        )
        if self.store not in STORES:
            raise ValueError(_checks.unknown("store", self.store, STORES))
        if self.elastic_period and self.sync_period:
            raise ValueError("sync_period and elastic_period are two ways to merge local steps. Set only one.")
        if self.elastic_period and self.max_staleness is not None:
            raise ValueError(
                "An elastic exchange uses the centre as it is then, so is never stale. Unset max_staleness."
            )
        if self.connect is not None:
            endpoint(self.connect)
            if self.store == "shared_memory":
                raise ValueError("connect names a server, so store cannot be 'shared_memory'. Leave store out.")
        elif self.keys is not None:
            raise ValueError(
                "keys is for the server that connect names; a job's own server makes its own. Set connect."
            )
