"""``Solver``: a training step from a loss and a rule's name, in one call."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from accel_opt import _checks
from accel_opt.graph.computation import Pairs, as_mapping, check_inputs
from accel_opt.graph.function import Outputs
from accel_opt.graph.library import Variable, is_shared, is_variable, lib
from accel_opt.graph.walk import roots
from accel_opt.optim.objective import scalar_loss
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.vector import parameters_of
from accel_opt.schedules import Schedule

# For each solver, the argument of its rule that `momentum` stands for.
_MOMENTUM = {
    "adagrad": "initial_accumulator",
    "adam": "beta1",
    "momentum": "momentum",
    "rmsprop": "rho",
    "sgd": None,
}


class Solver(Optimizer):
    """Minimizes ``loss``. It is ready to ``step`` once made, which under sync is collective.

    Args:
        inputs: The variables for which each step gets arrays.
        loss: A scalar.
        solver_name: adam, rmsprop, momentum, adagrad or sgd, in any letter case.
        base_lr: The learning rate: a number or a shared scalar.
        lr_policy: "fixed", or a schedule of this solver's steps that multiplies ``base_lr``.
        momentum: Adam's β₁, RMSProp's ρ, momentum's μ or Adagrad's initial accumulator. None leaves the rule's
            default. sgd has none, and takes only None or 0.
        weight_decay: Adds wd·θ to the gradient of each of ``vars_to_opt``.
        vars_to_opt: Shared variables and layers, or one of either. By default, every float shared variable
            that the loss has a gradient for.
        givens: Substitutions to make in the loss.
        outputs: Further values for a step to compute. It then returns the loss and those.
        updates: New values for shared variables that are not trained.
        options: Those of every optimizer, except ``update_method``.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        loss: Variable,
        solver_name: str,
        base_lr: Any,
        lr_policy: str | Schedule = "fixed",
        momentum: float | None = None,
        weight_decay: float = 0.0,
        vars_to_opt: Any = None,
        *,
        givens: Pairs = None,
        outputs: Outputs = None,
        updates: Pairs = None,
        **options: Any,
    ) -> None:
        if not isinstance(solver_name, str) or solver_name.lower() not in _MOMENTUM:
            raise ValueError(_checks.unknown("solver", solver_name, _MOMENTUM))
        fixed = isinstance(lr_policy, str) and lr_policy.lower() == "fixed"
        if not fixed and (is_variable(lr_policy) or not callable(lr_policy)):
            raise ValueError(f"lr_policy must be 'fixed' or a schedule from accel_opt.schedules, not {lr_policy!r}.")
        if "update_method" in options:
            raise TypeError("Solver takes no update_method: solver_name names the rule.")
        inputs, loss, givens = check_inputs(inputs), scalar_loss(loss, "loss"), as_mapping(givens, "givens")
        updates = as_mapping(updates, "updates")
        #: The shared variables that a step changes.
        self.parameters = parameters_of(
            _trainable(loss, givens, updates) if vars_to_opt is None else _listed(vars_to_opt)
        )
        self._arguments: dict[str, Any] = options | {
            "inputs": inputs,
            "loss": loss,
            "solver_name": solver_name,
            "base_lr": base_lr,
            "lr_policy": lr_policy,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "vars_to_opt": None if vars_to_opt is None else self.parameters,
            "givens": givens,
            "outputs": outputs,
            "updates": updates,
        }
        arguments = _rule_arguments(solver_name, momentum, weight_decay, options.pop("update_method_args", None))
        super().__init__(base_lr, update_method=solver_name, update_method_args=arguments, **options)
        self._initialize(inputs, [loss], self.parameters, givens, 1 if fixed else lr_policy, outputs, updates)

    @staticmethod
    def _results(outputs: Sequence[jax.Array], norm: jax.Array) -> jax.Array:
        return outputs[0]

    def step(self, arrays: Sequence[Any] = (), weight: float | None = None) -> Any:
        """Take a step. Returns this rank's loss from before it, without the weight decay."""
        return self._step(arrays, weight)

    def derive(self, **changes: Any) -> "Solver":
        """Another solver with a state of its own, and these arguments changed: ``vars_to_opt`` or ``loss``, say."""
        arguments = dict(self._arguments)
        if str(changes.get("solver_name", arguments["solver_name"])).lower() != arguments["solver_name"].lower():
            arguments |= {"momentum": None, "update_method_args": None}  # They mean something else to another rule.
        return Solver(**arguments | changes)


def _rule_arguments(name: str, momentum: float | None, weight_decay: float, others: Any) -> dict[str, Any]:
    arguments, key = dict(others or {}), _MOMENTUM[name.lower()]
    if "weight_decay" in arguments or (momentum is not None and key in arguments):
        repeated = "weight_decay" if "weight_decay" in arguments else key
        raise ValueError(f"update_method_args has {repeated}, which the solver's own arguments set. Leave it out.")
    return arguments | {"weight_decay": weight_decay} | ({key: momentum} if key and momentum is not None else {})


def _listed(selection: Any) -> list[Variable]:
    alone = is_variable(selection) or hasattr(selection, "get_params")
    if not alone and (isinstance(selection, str) or not isinstance(selection, Iterable)):
        raise TypeError(f"vars_to_opt must hold shared variables or layers, not {selection!r}.")
    listed = [
        variable
        for item in ([selection] if alone else selection)
        for variable in (item.get_params(trainable=True) if hasattr(item, "get_params") else [item])
    ]
    if not listed:
        raise ValueError("vars_to_opt is empty. Pass None for all the variables that the loss reaches.")
    return listed


def _trainable(loss: Variable, givens: dict[Variable, Variable], updates: dict[Variable, Variable]) -> list[Variable]:
    """Weight decay would wear away a target net behind ``disconnected_grad``, so being in the graph is not enough."""
    candidates = [
        variable
        for variable in roots([loss], givens)
        if is_shared(variable)
        and getattr(variable, "dtype", "").startswith("float")
        and variable.default_update is None
        and variable not in updates
    ]
    with lib.config.change_flags(cxx=""):
        grads = lib.grad(loss, candidates, disconnected_inputs="ignore", return_disconnected="none")
    reached = [variable for variable, grad in zip(candidates, grads, strict=True) if grad is not None]
    if not reached:
        raise ValueError("The loss has a gradient for no shared variable, so there is nothing to optimize.")
    return reached
