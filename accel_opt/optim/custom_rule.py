"""Update rules that users write as Lasagne does: a function that builds an update graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from accel_opt.graph import checks
from accel_opt.graph.computation import Computation, Pairs, as_mapping
from accel_opt.graph.library import T, Variable, is_stream, is_variable
from accel_opt.graph.residency import Container
from accel_opt.graph.walk import roots, substitute
from accel_opt.optim.groups import Groups
from accel_opt.optim.objective import Objective
from accel_opt.optim.rule import Applied, Rule, Step, keep_if


class CustomRule(Rule):
    """Lowers ``method(grads, params, learning_rate, **arguments)``.

    Whatever else it updates is its state. That stays in the shared variables that the method made.
    """

    def __init__(
        self, method: Callable[..., Any], arguments: Mapping[str, Any], objective: Objective, groups: Groups
    ) -> None:
        self.name = getattr(method, "__name__", type(method).__name__)
        self._layout, parameters = objective.layout, objective.parameters
        grads = [parameter.type() for parameter in parameters]
        rate = T.scalar("learning_rate", dtype=self._layout.dtype.name)
        self._check_call(method, arguments)
        result = method(list(grads), list(parameters), rate, **arguments)
        updates = as_mapping(self._updates_in(result), f"the updates from {self.name}")
        if set(groups.lr_mults) != {1}:
            updates = self._at_own_rates(updates, rate, list(zip(parameters, grads, groups.lr_mults, strict=True)))
        following = [updates.pop(parameter, parameter) for parameter in parameters]
        self._computation = Computation(
            [rate], following, updates=updates, bound=[*grads, *parameters], precision=objective.precision
        )
        self.computations = [self._computation]
        self.variables = [variable for variable in updates if not is_stream(variable)]
        listed = set(map(Container.of, self.variables))
        self.extras = [container for container in self._computation.writes if container not in listed]

    def _check_call(self, method: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        try:
            signature = inspect.signature(method)
        except ValueError:  # Some built-in callables have none.
            return
        try:
            signature.bind("grads", "params", "learning_rate", **arguments)
        except TypeError as error:
            raise ValueError(
                f"The rule {self.name}{signature} cannot be called with grads, params, learning_rate and "
                f"update_method_args {dict(arguments)}: {error}. Change the function, or set update_method_args "
                "to what it takes ({} for nothing)."
            ) from None

    def _updates_in(self, result: Any) -> Pairs:
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping | list):
            result = result[0]  # (updates, steps)
        is_pairs = isinstance(result, list | tuple) and not any(map(is_variable, result))
        if not (is_pairs or isinstance(result, Mapping)):
            raise TypeError(f"{self.name} must return updates (a dict, or a list of pairs) or (updates, steps).")
        return result

    def _at_own_rates(
        self, updates: dict[Variable, Variable], rate: Variable, trained: Sequence[tuple[Variable, Variable, float]]
    ) -> dict[Variable, Variable]:
        """``trained`` has each parameter, its gradient and its lr_mult.

        The method has seen all parameters at once, so that its state is the same whatever the groups. A variable of
        that state goes at the rate of the parameters that it moves, or else of those whose gradients it takes in.
        """
        reads, rated = {variable: set(roots([value])) for variable, value in updates.items()}, dict(updates)
        for variable in (variable for variable in updates if rate in reads[variable] and not is_stream(variable)):
            lr_mult, *others = (
                {lr_mult for parameter, _, lr_mult in trained if parameter is variable}
                or {lr_mult for parameter, _, lr_mult in trained if variable in reads.get(parameter, ())}
                or {lr_mult for _, grad, lr_mult in trained if grad in reads[variable]}
                or {lr_mult for _, _, lr_mult in trained}
            )
            if others:
                raise ValueError(
                    f"The rule {self.name} updates {variable} by the learning rate, for parameters whose groups differ "
                    "in lr_mult. Keep such a variable for each parameter, or give them one lr_mult."
                )
            (rated[variable],) = substitute([updates[variable]], {rate: rate * self._layout.dtype.type(lr_mult)})
        return rated

    def apply(self, step: Step) -> Applied:
        arrays = [step.rate, *self._layout.split(step.gradient), *self._layout.split(step.theta)]
        following, changes, fault = self._computation(arrays, step.scope)
        ok = step.ok if fault is None else step.ok & (fault == 0)
        theta = keep_if(ok, step.treatment.unless_frozen(self._layout.join(following), step.theta), step.theta)
        fault = checks.then(step.fault, None if fault is None else jnp.where(step.ok, fault, 0))
        return Applied(theta, step.state, keep_if(ok, changes, step.scope), fault)
