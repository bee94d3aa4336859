"""A parameter server that runs by itself, for workers that join, die and rejoin."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from accel_opt import _checks
from accel_opt.graph import lib
from accel_opt.optim import state_dict
from accel_opt.optim.central_rule import CentralRule
from accel_opt.optim.groups import GroupList, Groups, checked_groups
from accel_opt.optim.progress import Progress
from accel_opt.optim.rules import make_rule
from accel_opt.optim.strategies import Async
from accel_opt.optim.vector import Layout
from accel_opt.sync.stores import Reply
from accel_opt.sync.stores.access import ServerKeys
from accel_opt.sync.stores.server import Server, ServerSummary


class ParameterServer:
    """Holds the central state for optimizers with ``strategy=Async(connect=address)``.

    It listens from the moment that it is made, and answers while ``run`` runs. The learning rate, its schedule
    and the clipping are each worker's own.

    Args:
        parameters: The initial values, in the order of the workers' parameters. All are float32, or all float64.
        names: The parameters' names, which make ``state_dict`` that of the workers' optimizers.
        update_method: A rule's name. Workers with another rule, or other arguments, are refused.
        update_method_args: The rule's arguments.
        groups: The workers' parameter groups, by patterns of ``names``.
        strategy: The workers' options. Its ``store``, ``connect`` and ``keys`` play no part here.
        address: Where to listen. Port 0 or * picks a free one.
        keys: A folder from ``create_keys``. Required unless the address is loopback or IPC, where a server without
            keys admits only its owner's processes.
        until_tally: The total of the workers' ``tally`` at which the run is complete. None: serve until ``stop``.
        silence: Seconds without a request after which a worker counts as lost; by default ACCEL_OPT_TIMEOUT.
            One whose connection closes is lost sooner.

    Attributes:
        address: Where it listens, with the port that it got.
    """

    def __init__(
        self,
        parameters: Sequence[np.ndarray],
        *,
        update_method: str,
        names: Sequence[str] | None = None,
        update_method_args: Mapping[str, Any] | None = None,
        groups: GroupList = None,
        strategy: Async | None = None,
        address: str = "tcp://127.0.0.1:0",
        keys: str | os.PathLike[str] | None = None,
        until_tally: int | None = None,
        silence: float | None = None,
    ) -> None:
        if not isinstance(update_method, str):
            raise TypeError(f"A server's update_method must be a built-in rule's name, not {update_method!r}.")
        if not isinstance(strategy, Async | None):
            raise TypeError(f"A server's strategy must be an Async object, not {strategy!r}.")
        theta, shapes = _flattened(parameters)
        if names is not None and len(names) != len(shapes):
            raise ValueError(f"There are {len(names)} names for {len(shapes)} parameters.")
        variables = list(map(lib.shared, map(np.asarray, parameters), names or [""] * len(shapes)))
        self._layout, rule = Layout(variables), make_rule(update_method, update_method_args or {})
        self._until = math.inf if until_tally is None else _checks.count("until_tally", until_tally)
        silence = None if silence is None else _checks.real("silence", silence, positive=True)
        self._central = central = CentralRule(
            strategy or Async(), rule, self._layout, Groups(checked_groups(groups), variables)
        )
        self._rule = central.rule
        central.compile()
        rows, clock = central.rows_of(theta, self._rule.initial_state(np.zeros_like(theta)))
        admitted = None if keys is None else ServerKeys.load(keys)
        self._server = Server(central.schema, central, address, keys=admitted, silence=silence)
        self._server.store.write(rows, 0, clock)
        self._stopping = self._closed = False
        self.address = self._server.address

    def run(
        self, on_progress: Callable[[ServerSummary], Any] | None = None, *, every: float = 1.0
    ) -> tuple[np.ndarray, ServerSummary]:
        """Serve until the tally is reached and no worker is live, then close. Returns the flat vector and a summary.

        ``on_progress`` is called about ``every`` so many seconds. Workers wait while it runs.
        """
        if self._closed:
            raise RuntimeError("The server is closed. Make another for another run.")
        every = _checks.real("every", every)
        due = time.monotonic() + every

        def done() -> bool:
            nonlocal due
            summary = self.summary()
            if on_progress and time.monotonic() >= due:
                on_progress(summary)
                due = time.monotonic() + every
            return self._stopping or (summary.tally >= self._until and not summary.live)

        with self:
            self._server.serve(done)
        return self.vector(), self.summary()

    def vector(self) -> np.ndarray:
        """A copy of the central parameters, end to end. During ``run``, call it from ``on_progress`` only."""
        return self._server.store.pull().rows[0]

    def state_dict(self) -> dict[str, np.ndarray]:
        """The central state, in an optimizer's format. During ``run``, call it from ``on_progress`` only."""
        reply, progress = self._server.store.read(), Progress(0, None)
        progress.steps = reply.counts.steps
        state = self._central.state_in(reply) or self._rule.initial_state(np.zeros_like(reply.rows[0]))
        return state_dict.pack(self._layout, self._rule, progress, reply.rows[0], state)

    def load_state_dict(self, state: Mapping[str, Any], *, tally: int = 0) -> None:
        """Before ``run``: go on from a server's or an optimizer's state dict, and add ``tally`` to the count."""
        loaded = state_dict.unpack(state, self._layout, self._rule, {})
        state_dict.require_no_accumulation(state)
        rows, clock = self._central.rows_of(loaded.params, loaded.vectors | loaded.others)
        self._server.store.write(rows, loaded.counters["steps"], clock)
        self._server.store.tally(_checks.count("tally", tally, least=0))

    def _report(self, amount: int, entry: np.ndarray, take: bool) -> Reply:
        return self._server.store.report(amount, entry, take)

    def summary(self) -> ServerSummary:
        """The run so far. During ``run``, call it from ``on_progress`` only."""
        return self._server.summary()

    def stop(self) -> None:
        """Make ``run`` return soon. A signal handler or another thread may call this."""
        self._stopping = True

    def close(self) -> None:
        """Stop listening. ``run`` does this as it ends."""
        self._closed = True
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _flattened(parameters: Sequence[np.ndarray]) -> tuple[np.ndarray, list[tuple[int, ...]]]:
    arrays = [np.asarray(value) for value in parameters] if isinstance(parameters, list | tuple) else []
    if (dtypes := {array.dtype.name for array in arrays}) not in ({"float32"}, {"float64"}):
        raise TypeError(
            "parameters must be a list of arrays that are all float32 or all float64, such as "
            f"[p.get_value() for p in params]; it is a {type(parameters).__name__} with dtypes {sorted(dtypes)}."
        )
    return np.concatenate([array.ravel() for array in arrays]), [array.shape for array in arrays]
