"""The sampled loss whose gradients give K-FAC its factors."""

from typing import Any

from accel_opt.graph.library import Variable, disconnected_grad
from accel_opt.nn.distributions import Categorical, DiagonalGaussian


def fisher_loss(policy: Categorical | DiagonalGaussian, values: Variable | None = None, *, noise: Any) -> Variable:
    """mean log π(a) − mean((V − stopgrad(V + ξ))²), with a ~ π and ξ ~ N(0, 1).

    Args:
        policy: The action distribution, or a classifier's.
        values: A vector of value estimates. Without it there is no second term.
        noise: A ``RandomStream``. Or the draws themselves: what ``policy.sample`` takes, and with ``values``
            a pair of that and ξ.
    """
    if values is not None and values.ndim != 1:
        raise ValueError(f"values must be a vector with an entry for each row, but {values} has {values.ndim} axes.")
    if hasattr(noise, "normal"):
        xi = None if values is None else noise.normal(size=values.shape, dtype=values.dtype)
        noise = policy.noise_from(noise)
    elif values is not None:
        if not (isinstance(noise, tuple | list) and len(noise) == 2):
            raise TypeError("With values, noise must be a RandomStream, or a pair: the policy's noise and the values'.")
        noise, xi = noise
    loss = policy.log_prob(disconnected_grad(policy.sample(noise))).mean()
    if values is None:
        return loss
    # The same as V − stopgrad(V + ξ), but a large V does not round ξ away.
    return loss - ((values - disconnected_grad(values) - xi) ** 2).mean()
