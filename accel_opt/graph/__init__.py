"""The graph library in use (``lib``, and its tensor module ``T``) and the compiler for its graphs."""

from accel_opt.graph import rules as _rules  # noqa: F401  (fills the table of lowerings)
from accel_opt.graph.conv import conv2d, pool2d
from accel_opt.graph.function import compile_function
from accel_opt.graph.library import T, lib, log_softmax, softmax
from accel_opt.graph.lowering import LoweringError, register_lowering
from accel_opt.graph.stream import RandomStream

__all__ = [
    "LoweringError",
    "RandomStream",
    "T",
    "compile_function",
    "conv2d",
    "lib",
    "log_softmax",
    "pool2d",
    "register_lowering",
    "softmax",
]


def __dir__() -> list[str]:
    return __all__
