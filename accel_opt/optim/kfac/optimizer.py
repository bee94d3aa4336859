"""``KfacOptimizer``: A2C's kind of step, preconditioned by Kronecker factors."""

from collections.abc import Iterable, Sequence
from typing import Any

from accel_opt.graph.computation import Pairs
from accel_opt.graph.function import Outputs
from accel_opt.graph.library import Variable
from accel_opt.graph.rewrite import stabilize_log_softmax
from accel_opt.optim.groups import Groups
from accel_opt.optim.kfac.layers import register
from accel_opt.optim.kfac.options import Options
from accel_opt.optim.kfac.rule import KfacRule, count_in
from accel_opt.optim.kfac.sites import Sites
from accel_opt.optim.kfac.state import State
from accel_opt.optim.misuse import explained
from accel_opt.optim.objective import Objective, scalar_loss
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.rule import Rule
from accel_opt.optim.strategies import Single, Sync
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.optim.vector import Layout, parameters_of

_NEEDS_PRECISION = "its step magnifies rounding errors by up to 1/damping"
_NEEDS_ALL = "its step needs the whole gradient and the same factors on every rank"


class KfacOptimizer(A2cOptimizer):
    """One natural-gradient step on a whole batch, within a trust region. The defaults are ACKTR's.

    Args:
        learning_rate: A number, a shared scalar or a schedule.
        momentum: μ in b ← μb + νu;  θ ← θ − η(1 − μ)b.
        clip_kl: The bound on η²·⟨νu, F·νu⟩, which sets ν.
        damping: Added to the eigenvalues of each block.
        factored_damping: Share the damping out among a block's factors instead.
        weight_decay: Adds wd·θ to the gradient, and wd to the damping.
        rho: ρ in F ← ρF + (1 − ρ)·new.
        kfac_update: Steps between eigendecompositions.
        cold_iter: So many batches are averaged into the factors first, while momentum SGD takes the steps.
        cold_clip: The largest L2 norm of the gradient in those steps.
        options: Those of every optimizer, except the update method, ``groups`` and ``compute_dtype``.
    """

    @explained
    def __init__(
        self,
        learning_rate: Any,
        *,
        momentum: float = 0.9,
        clip_kl: float = 0.001,
        damping: float = 0.01,
        factored_damping: bool = False,
        weight_decay: float = 0.0,
        rho: float = 0.99,
        kfac_update: int = 1,
        cold_iter: int = 10,
        cold_clip: float = 0.5,
        max_nonfinite: int | None = 10,
        **options: Any,
    ) -> None:
        if given := sorted(options.keys() & {"update_method", "update_method_args"}):
            raise TypeError(f"KfacOptimizer takes no {given[0]}: K-FAC is the rule, and its arguments are keywords.")
        if options.get("groups"):
            raise ValueError(
                "K-FAC cannot run with groups: its trust region bounds the step of all parameters at one rate. "
                "To freeze some, leave them out of the target and the layers."
            )
        if options.get("compute_dtype"):
            raise ValueError(f"K-FAC cannot run with compute_dtype: {_NEEDS_PRECISION}. Leave it out.")
        self._options = Options(
            momentum=momentum,
            clip_kl=clip_kl,
            damping=damping,
            factored_damping=factored_damping,
            weight_decay=weight_decay,
            rho=rho,
            kfac_update=kfac_update,
            cold_iter=cold_iter,
            cold_clip=cold_clip,
        )
        super().__init__(learning_rate, max_nonfinite=max_nonfinite, **options)
        _require_supported(self._strategy)

    @explained
    def initialize(  # type: ignore[override]
        self,
        inputs: Sequence[Variable],
        losses: Variable | Sequence[Variable],
        constraints: Variable | Sequence[Variable] | None,
        target: Any,
        givens: Pairs = None,
        lr_mult: Any = 1,
        *,
        fisher_loss: Variable,
        layers: Iterable[Any],
        outputs: Outputs = None,
        updates: Pairs = None,
    ) -> None:
        """Compile the step on the sum of ``losses``, and the factor statistics.

        Args:
            fisher_loss: The mean log-likelihood of targets that are drawn from the model itself, such as
                ``nn.fisher_loss`` builds. It is a function of the same inputs, and the factors come from it.
            layers: A ``KfacLayer``, or any object with ``W`` and ``b``, for each dense or conv layer to
                precondition. Other parameters take the plain gradient.
        """
        self._require_uninitialized()
        parameters = parameters_of(target)
        # This rebuilds part of the graph, so it comes before the layers are looked for.
        (self._fisher_loss,) = stabilize_log_softmax([scalar_loss(fisher_loss, "fisher_loss")])
        layout = Layout(parameters)
        self._state = State(register(layers, Sites(self._fisher_loss), parameters, layout), layout)
        super().initialize(inputs, losses, constraints, parameters, givens, lr_mult, outputs=outputs, updates=updates)

    def _make_rule(self, objective: Objective, groups: Groups) -> Rule:
        return KfacRule(objective, self._fisher_loss, self._state, self._options, self._progress.patience)

    @property
    def skipped_statistics(self) -> int:
        """The number of steps whose batch was left out of the factors, for NaN or infinite statistics."""
        return count_in(self._state.skipped) if self._started else 0


def _require_supported(strategy: Strategy) -> None:
    if isinstance(strategy, Single):
        return
    if not isinstance(strategy, Sync):
        kind = type(strategy).__name__.lower()
        raise ValueError(f"K-FAC cannot run under the {kind} strategy: {_NEEDS_ALL}. Use single or sync.")
    for option, is_set, cause in [
        ("sharded", strategy.sharded, _NEEDS_ALL),
        ("wire_dtype", strategy.wire_dtype, _NEEDS_PRECISION),
        ("accumulate", strategy.accumulate > 1, "each batch's statistics belong to one step"),
    ]:
        if is_set:
            raise ValueError(f"K-FAC cannot run under sync with {option}: {cause}. Leave that option out.")
