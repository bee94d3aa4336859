"""From a network's score for each discrete action to actions, in the graph. It honours masks and factors."""

import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable, disconnected_grad
from accel_opt.nn.distributions import FORBIDDEN, MultiCategorical, by_factor, pick
from accel_opt.rl.envs.interface import Spaces


def masked(spaces: Spaces, scores: Variable, observations: Variable) -> Variable:
    return scores if spaces.mask is None else T.switch(T.neq(observations[:, spaces.mask], 0), scores, FORBIDDEN)


def distribution(spaces: Spaces, logits: Variable, observations: Variable) -> nn.Categorical | MultiCategorical:
    logits = masked(spaces, logits, observations)
    return MultiCategorical(logits, spaces.factors) if spaces.factors else nn.Categorical(logits)


def best(spaces: Spaces, values: Variable, observations: Variable) -> Variable:
    """The allowed action of the highest ``value_of``."""
    values = masked(spaces, values, observations)
    return T.argmax(by_factor(values, spaces.factors) if spaces.factors else values, axis=-1).astype("int32")


def value_of(spaces: Spaces, values: Variable, actions: Variable) -> Variable:
    """With factors it is the mean of their values, so that each can choose its best by itself."""
    return _taken(spaces, values, actions).mean(axis=1) if spaces.factors else pick(values, actions)


def log_probs_of(spaces: Spaces, log_probs: Variable, actions: Variable) -> Variable:
    """The same for distributions of returns, by action and atom. The factors' are mixed in equal shares."""
    if not spaces.factors:
        return pick(log_probs, actions)
    taken = _taken(spaces, log_probs, actions)
    most = disconnected_grad(taken.max(axis=1))
    return most + T.log(T.exp(taken - most[:, None]).mean(axis=1))


def _taken(spaces: Spaces, values: Variable, actions: Variable) -> Variable:
    starts = np.array(spaces.factor_starts, np.int32)
    return values[T.arange(actions.shape[0])[:, None], actions + starts]
