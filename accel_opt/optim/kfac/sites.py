"""Finds where a graph applies a layer's weights.

Reading the input, output, stride and padding off the graph means that they cannot disagree with it.
"""

import dataclasses
import importlib
from collections.abc import Iterator

from accel_opt.graph.conv import Conv2d, Pair
from accel_opt.graph.library import Node, Variable, is_shared, op_name
from accel_opt.graph.residency import Container
from accel_opt.graph.rewrite import source_of
from accel_opt.graph.walk import nodes_in_order

_PRODUCTS = ("Dot", "MatMul")
# What the libraries put between a matrix and the product that it enters.
_REARRANGEMENTS = ("Cast", "DimShuffle", "Reshape", "SpecifyShape", "Unbroadcast")


@dataclasses.dataclass(frozen=True)
class Window:
    """How a convolution cuts its patches."""

    size: Pair
    stride: Pair
    padding: tuple[Pair, ...]
    dilation: Pair = (1, 1)
    flipped: bool = False


@dataclasses.dataclass(frozen=True)
class Site:
    """A product or convolution. The bias only shifts ``output``, so its gradient is the pre-activation's."""

    input: Variable
    output: Variable
    #: Whether the weights' first axis runs over the outputs.
    outputs_first: bool
    window: Window | None = None


class Sites:
    """The products, convolutions and sums of one graph."""

    def __init__(self, loss: Variable) -> None:
        self._nodes = nodes_in_order([loss])

    def find(self, weights: Variable, name: str) -> Site:
        sites = [site for node in self._nodes if (site := _site(node, weights, name))]
        if not sites:
            raise ValueError(
                f"fisher_loss does not apply {name} as T.dot(x, W), x @ W or conv2d(x, W). K-FAC cannot see a "
                "layer inside a scan or a recomputed function, or one whose weights are transformed first. "
                "Leave it out of layers, and it takes the plain gradient."
            )
        if len(sites) > 1:
            raise ValueError(
                f"fisher_loss applies {name} {len(sites)} times, and K-FAC needs one input and one output for a "
                "layer. Build the whole loss on one pass through the network, or leave the layer out."
            )
        return sites[0]

    def adds(self, site: Site, bias: Variable) -> bool:
        """Whether some sum has both the site's output and ``bias`` among its terms."""
        sums = (list(_terms(node.outputs[0])) for node in self._nodes if op_name(node.outputs[0]) == "Add")
        return any(site.output in terms and any(_same(term, bias) for term in terms) for terms in sums)


def _terms(variable: Variable) -> Iterator[Variable]:
    pending, seen = [variable], set()
    while pending:
        term = source_of(pending.pop())
        if op_name(term) != "Add":
            yield term
        elif term not in seen:
            seen.add(term)
            pending.extend(term.owner.inputs)


def _same(variable: Variable, parameter: Variable) -> bool:
    return is_shared(variable) and Container.of(variable) is Container.of(parameter)


def _site(node: Node, weights: Variable, name: str) -> Site | None:
    kind = type(getattr(node.op, "core_op", node.op)).__name__
    if not (kind in _PRODUCTS or kind == "AbstractConv2d" or isinstance(node.op, Conv2d)):
        return None
    operand, steps = node.inputs[1], []
    while op_name(operand) in _REARRANGEMENTS:
        steps.append(operand.owner.op)
        operand = operand.owner.inputs[0]
    if not _same(operand, weights):
        return None
    orders = [[axis for axis in op.new_order if axis != "x"] for op in steps if hasattr(op, "new_order")]
    swaps = sum(order != sorted(order) for order in orders)
    if kind in _PRODUCTS:
        return Site(node.inputs[0], node.outputs[0], swaps % 2 == 1) if weights.ndim in (1, 2) else None
    if swaps or weights.ndim != 4:
        return None
    return Site(node.inputs[0], node.outputs[0], True, _window(node, weights.get_value(borrow=True).shape[2:], name))


def _window(node: Node, size: Pair, name: str) -> Window:
    op = node.op
    if isinstance(op, Conv2d):
        return Window(size, op.stride, tuple((p, p) for p in op.padding))
    if op.num_groups > 1:
        raise ValueError(f"{name} is a grouped convolution, which K-FAC does not cover. Leave it out of layers.")
    spans = [(length - 1) * gap + 1 for length, gap in zip(size, op.filter_dilation, strict=True)]
    padding = importlib.import_module(type(op).__module__).border_mode_to_pad(op.border_mode, 2, spans)
    return Window(size, op.subsample, tuple(padding), op.filter_dilation, op.filter_flip)
