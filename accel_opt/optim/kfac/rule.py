"""K-FAC as a rule: it observes each batch's curvature, and then steps by its update graph."""

import contextlib
import functools
import logging
from collections.abc import Sequence

import jax

from accel_opt.graph import cpu
from accel_opt.graph.computation import Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.residency import Container
from accel_opt.optim.custom_rule import CustomRule
from accel_opt.optim.groups import Groups
from accel_opt.optim.kfac.curvature import Curvature, number_of
from accel_opt.optim.kfac.options import Options
from accel_opt.optim.kfac.state import State
from accel_opt.optim.kfac.updates import kfac_updates
from accel_opt.optim.objective import Objective
from accel_opt.optim.rule import Applied, Step, keep_if
from accel_opt.optim.state import Fault

logger = logging.getLogger("accel_opt")


def count_in(variable: Variable) -> int:
    return int(Container.of(variable).peek())


class KfacRule(CustomRule):
    def __init__(
        self, objective: Objective, fisher_loss: Variable, state: State, options: Options, patience: int | None
    ) -> None:
        super().__init__(
            functools.partial(kfac_updates, state=state, options=options),
            {},
            objective,
            Groups([], objective.parameters),
        )
        self.name, self.variables = "K-FAC", state.variables
        self._state, self._options, self._patience = state, options, patience
        self._curvature = Curvature(objective, fisher_loss, state, options)
        self.observers = [self._curvature.computation]
        self.computations = [*self.computations, *self.observers]
        self.observed_size = sum(size * size for size in state.sizes)
        self._warned = False

    @property
    def description(self) -> str:
        layers = [(a.weights, a.bias, a.joint, a.spatial_average, a.view) for a in self._state.layers]
        return f"K-FAC with {self._options} on {layers}"

    def precision(self) -> contextlib.AbstractContextManager[object]:
        """Recent GPUs would multiply in TF32, whose error the small eigenvalues magnify."""
        return jax.default_matmul_precision("highest")

    def observe(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array], loss: jax.Array
    ) -> tuple[jax.Array, Scope, jax.Array | None]:
        return self._curvature.statistics(scope, theta, arrays)

    def apply(self, step: Step) -> Applied:
        scope, fault = self._curvature.absorb(step)
        theta, state, changes, _ = super().apply(step._replace(scope=scope))
        if step.ranks.size > 1 and not cpu.in_use():
            # Each GPU picks its kernels for the products by its own timings, and they round differently.
            theta, fault = step.ranks.from_rank_0(lambda: theta, theta, fault)
        if self._patience:
            in_a_row = scope[number_of(self._state.skipped_in_a_row)]
            fault = Fault.OBSERVED.where(step.ok & (in_a_row >= self._patience), fault)
        ok = step.ok & (fault == 0)
        return Applied(keep_if(ok, theta, step.theta), state, keep_if(ok, changes, step.scope), fault)

    def warn(self) -> None:
        if not self._warned and count_in(self._state.skipped):
            self._warned = True
            logger.warning(
                "Left a batch out of K-FAC's factors: its statistics are not finite. See skipped_statistics."
            )
