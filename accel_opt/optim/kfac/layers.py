"""Registering a layer, and the blocks of the Fisher matrix that it stands for."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from accel_opt import _checks
from accel_opt.graph.library import Variable, is_shared, is_variable
from accel_opt.graph.residency import Container
from accel_opt.optim.kfac.sites import Site, Sites
from accel_opt.optim.vector import Layout


@dataclasses.dataclass(frozen=True, eq=False)
class KfacLayer:
    """A dense or convolutional layer, by its parameters. Its input and output are found in the graph.

    Args:
        W: The weights: the right operand of a matrix product, transposed or not, or a convolution's filters.
        b: The bias that is added to the result, if there is one.
        separate_bias: Give the bias a block of its own, G alone, instead of a column in A.
        spatial_average: For a convolution, average the patches and sum the gradients over the positions.
        channel_factorization: Split A in two, by the leading singular triple of each input seen as a matrix.
            True for a convolution with 1 x 1 outputs: the matrix is channels by kernel area. For a dense layer
            on flattened images, the matrix's shape. The bias then has its own block.
    """

    W: Variable
    b: Variable | None = None
    _: dataclasses.KW_ONLY
    separate_bias: bool = False
    spatial_average: bool = False
    channel_factorization: bool | tuple[int, int] = False

    def __post_init__(self) -> None:
        if not is_shared(self.W) or not (self.b is None or is_shared(self.b)):
            raise TypeError(
                f"A KfacLayer takes a layer's weights and bias as shared variables, not {self.W}, {self.b}."
            )


@dataclasses.dataclass(frozen=True)
class Block:
    """Parameters whose Fisher matrix is taken for the Kronecker product of some factors.

    Their gradients, each as a matrix with a column per output, are stacked; the factors go with that array's axes.
    """

    name: str
    #: Positions among the optimizer's parameters.
    parameters: tuple[int, ...]
    #: Positions among all factors, with G last.
    factors: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Registered:
    """A layer that has been found in the graph, and checked."""

    name: str
    site: Site
    weights: int
    bias: int | None
    n_in: int
    n_out: int
    #: Whether the bias is a column of A.
    joint: bool
    spatial_average: bool
    #: The shape in which channel factorization sees an input.
    view: tuple[int, int] | None

    @property
    def factor_sizes(self) -> dict[str, int]:
        inner = {"A1": self.view[0], "A2": self.view[1]} if self.view else {"A": self.n_in + self.joint}
        return {f"{self.name}/{label}": size for label, size in (inner | {"G": self.n_out}).items()}


def register(layers: Any, sites: Sites, parameters: Sequence[Variable], layout: Layout) -> list[Registered]:
    if is_variable(layers) or not isinstance(layers, Iterable):
        raise TypeError("layers must be a list, even if there is only one.")
    positions = {Container.of(parameter): position for position, parameter in enumerate(parameters)}
    taken: set[Container] = set()

    def claim(variable: Variable) -> int:
        container = Container.of(variable)
        if container not in positions:
            raise ValueError(f"{variable} is in layers, but not among the target's parameters. Add it there.")
        if container in taken:
            raise ValueError(f"{variable} is in layers twice. A parameter belongs to one layer.")
        taken.add(container)
        return positions[container]

    registered = [
        _checked(layer, claim(layer.W), None if layer.b is None else claim(layer.b), sites, layout)
        for layer in map(_as_layer, layers)
    ]
    if not registered:
        raise ValueError("layers is empty, so K-FAC has nothing to precondition. List the dense and conv layers.")
    return registered


def _as_layer(item: Any) -> KfacLayer:
    if isinstance(item, KfacLayer):
        return item
    if not hasattr(item, "W"):
        raise TypeError(f"Each of layers must be a KfacLayer(W, b), or have the attributes W and b; {item} does not.")
    return KfacLayer(item.W, getattr(item, "b", None))


def _checked(layer: KfacLayer, weights: int, bias: int | None, sites: Sites, layout: Layout) -> Registered:
    name, shape = layout.keys[weights], layout.shapes[weights]
    site = sites.find(layer.W, name)
    n_out = 1 if len(shape) == 1 else shape[0 if site.outputs_first else 1]
    n_in = math.prod(shape) // n_out
    if bias is not None:
        if math.prod(layout.shapes[bias]) != n_out:
            raise ValueError(
                f"{name} has {n_out} outputs, but its bias {layout.keys[bias]} has shape {layout.shapes[bias]}. "
                "Leave the bias out of the layer, and it takes the plain gradient."
            )
        if not sites.adds(site, layer.b):
            raise ValueError(f"{layout.keys[bias]} is given as the bias of {name}, but is not added to its output.")
    if layer.spatial_average and site.window is None:
        raise ValueError(f"spatial_average is for convolutions, and {name} is a dense layer.")
    view = _view(layer.channel_factorization, name, shape, n_in, conv=site.window is not None)
    joint = bias is not None and not layer.separate_bias and view is None
    return Registered(name, site, weights, bias, n_in, n_out, joint, bool(layer.spatial_average), view)


def _view(option: Any, name: str, shape: tuple[int, ...], n_in: int, *, conv: bool) -> tuple[int, int] | None:
    if option is False:
        return None
    if conv:
        if option is not True:
            raise ValueError(f"{name} is a convolution, so its channel_factorization is True or False, not {option!r}.")
        return shape[1], n_in // shape[1]
    sizes = [_checks.count("channel_factorization", n) for n in option] if isinstance(option, tuple | list) else []
    if len(sizes) != 2 or math.prod(sizes) != n_in:
        raise ValueError(
            f"{name} is a dense layer, so its channel_factorization is the shape of an input before flattening: "
            f"two sizes, such as (positions, channels), whose product is {n_in}. It is {option!r}."
        )
    return sizes[0], sizes[1]


def blocks_of(layers: Sequence[Registered], layout: Layout) -> list[Block]:
    blocks, start = [], 0
    for layer in layers:
        factors = tuple(range(start, start + len(layer.factor_sizes)))
        start += len(factors)
        bias = () if layer.bias is None else (layer.bias,)
        blocks.append(Block(layer.name, (layer.weights, *bias * layer.joint), factors))
        if bias and not layer.joint:
            blocks.append(Block(layout.keys[bias[0]], bias, factors[-1:]))
    return blocks
