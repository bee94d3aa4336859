"""Gives the ranks one starting point, and leaves each what is its own."""

import collections
import hashlib
from collections.abc import Sequence

import numpy as np

from accel_opt.graph.library import is_shared, op_name
from accel_opt.graph.residency import Container
from accel_opt.graph.rewrite import source_of
from accel_opt.graph.walk import nodes_in_order
from accel_opt.optim.objective import Objective
from accel_opt.optim.strategies.engine import Parts
from accel_opt.sync import World


def start_from_rank_0(parts: Parts) -> None:
    """Give every rank the parameters of rank 0, and its copies of them, such as a target net; also its statistics."""
    objective, world = parts.objective, parts.world
    layout = objective.layout
    world.require_same(f"{layout.dtype} {layout.shapes}", name="the parameters' shapes")
    copies = _copies_of_parameters(parts) if world.size > 1 else []
    parts.vector.assign(world.broadcast(parts.vector.peek(), name="the initial parameters"))
    copy_from_rank_0(world, copies, "the copies of the parameters")
    if world.size > 1:
        copy_from_rank_0(world, objective.common, "the running statistics and other variables that a step updates")


def _copies_of_parameters(parts: Parts) -> list[Container]:
    """The shared variables that differ between the ranks because the parameters do. Others that differ are refused,
    unless they are plainly each rank's own: random streams, data in an input's place, and what a step updates.
    """
    objective, world = parts.objective, parts.world
    computations = [*objective.computations, *parts.update.rule.computations]
    changing = {container for c in computations for container in (*c.streams, *c.writes)}
    read = [x for x in dict.fromkeys(container for c in computations for container in c.reads) if x not in changing]
    world.require_same(len(read), name="the number of shared variables that a step reads")
    if not read:
        return []
    own = [
        list(map(_digest, objective.layout.split(np.asarray(parts.vector.peek())))),
        [_digest(c.value) for c in read],
    ]
    parameters, others = zip(*world.gather(own, name="the shared variables that a step reads"), strict=True)
    originals, digests = set(zip(*parameters, strict=True)), zip(*others, strict=True)
    differing = {container: column for container, column in zip(read, digests, strict=True) if len(set(column)) > 1}
    twins = _second_network(objective, read)
    copies = [container for container, column in differing.items() if column in originals or container in twins]
    if unclear := [c.name or "(unnamed)" for c in differing if c not in copies and c not in objective.data]:
        raise ValueError(
            f"The ranks hold different values in the shared variables {', '.join(unclear)}, which are no copies of "
            "parameters. If all should hold the same, set them from one seed or with ao.world().broadcast(). If each "
            "rank has its own data there, pass that through givens, or set it after initialize()."
        )
    return copies


def _second_network(objective: Objective, candidates: Sequence[Container]) -> set[Container]:
    """A target net that is yet to be copied: for every parameter a variable of its shape, in the same kind of place.

    Empty if a parameter has none. A rank's own data may well have the shape of one parameter, but not of all, so used.
    """
    places: dict[Container, set[tuple[str | None, int]]] = collections.defaultdict(set)
    for node in nodes_in_order(objective.outputs):
        for position, source in enumerate(map(source_of, node.inputs)):
            if is_shared(source) and source_of(node.outputs[0]) is not source:
                places[Container.of(source)].add((op_name(node.outputs[0]), position))
    twins: set[Container] = set()
    for parameter, shape in zip(map(Container.of, objective.parameters), objective.layout.shapes, strict=True):
        alike = (
            c for c in candidates if c not in twins and places[c] & places[parameter] and np.shape(c.value) == shape
        )
        if (twin := next(alike, None)) is None:
            return set()
        twins.add(twin)
    return twins


def _digest(value: np.ndarray) -> str:
    array = np.asarray(value, order="C")
    return f"{array.shape}{hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()[:16]}"


def copy_from_rank_0(world: World, containers: Sequence[Container], name: str) -> None:
    streams = [container for container in containers if isinstance(container.value, np.random.Generator)]
    tensors = [container for container in containers if container not in streams]
    shapes = world.gather([np.shape(container.value) for container in tensors], name=name)
    if any(other != shapes[0] for other in shapes):
        raise ValueError(f"The ranks differ in the shapes of {name}: {shapes}.")
    for container in tensors:
        container.value = world.broadcast(container.value, name=name)
    for container in streams:
        container.value.bit_generator.state = world.gather(container.value.bit_generator.state, name=name)[0]
