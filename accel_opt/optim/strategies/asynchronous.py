"""The strategy of asynchronous training."""

import dataclasses

from accel_opt.optim.async_options import AsyncOptions
from accel_opt.optim.central_rule import CentralRule
from accel_opt.optim.strategies.engine import Engine, Parts, Strategy
from accel_opt.optim.strategies.workers import ElasticWorker, GradientWorker, PeriodicWorker


@dataclasses.dataclass(frozen=True)
class Async(AsyncOptions, Strategy):
    """Each worker applies its gradients to one central copy of the parameters, and waits for no other.

    The optimizer must be closed: that leaves every rank with the final central parameters.

    Args:
        n_update_chunks: Into how many pieces the central vector is cut, from 1 up to its length.
        store: "shared_memory", "server", or "auto": the first on one node, and the second across nodes.
        max_staleness: A push is dropped if more pushes than this were applied since its worker's read.
        sync_period: Take so many Adam steps locally, and push them as one.
        elastic_period: Train locally, and after every so many steps move worker and centre towards each other.
        elastic_alpha: The share of their distance that each of the two then moves.
        connect: The address of a ``ParameterServer`` to work for, in place of a store of the job's own.
        keys: The folder of CURVE keys for that server.
        label: Any text, such as a run's settings. A server refuses a worker with another label than its own.
    """

    def _start(self, parts: Parts) -> Engine:
        central = CentralRule(self, parts.update.rule, parts.objective.layout, parts.update.groups)
        worker = ElasticWorker if self.elastic_period else PeriodicWorker if self.sync_period else GradientWorker
        return worker(parts, self, central)
