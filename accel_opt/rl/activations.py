"""The activation functions that a config can name."""

from accel_opt.graph import T
from accel_opt.graph.library import Variable


def relu(x: Variable) -> Variable:
    return T.switch(x > 0, x, 0)


def elu(x: Variable) -> Variable:
    """The exponential never sees a large number, whose infinity would spoil the gradient."""
    return T.switch(x > 0, x, T.exp(T.switch(x > 0, 0, x)) - 1)


ACTIVATIONS = {"elu": elu, "relu": relu, "tanh": T.tanh}
