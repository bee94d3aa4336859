"""Runs a function with XLA's collectives as one and the same executable on every rank.

XLA pairs collectives by the executable. If the ranks' differ in any way, or one rank compiles anew, they can hang.
"""

import contextlib
import dataclasses
import functools
import hashlib
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .. import ending
from ..job import World
from ..waiting import Stopwatch

AXIS = "ranks"
_COLLECTIVE = re.compile(r"stablehlo\.(all_reduce|all_gather|all_to_all|reduce_scatter)")
_WATCHDOG_PERIOD = 0.2


class Watchdog:
    """Ends the job if a program's collectives do not end in time. Nothing can interrupt them but an abort."""

    def __init__(self, world: World) -> None:
        self._world = world
        #: The latest program's name, its time, and once it has been launched one of its results.
        self._latest: tuple[str, Stopwatch, jax.Array | None] | None = None
        if world.size > 1:
            threading.Thread(target=self._keep_watch, name="accel-opt watchdog", daemon=True).start()

    def launch(self, name: str, run: Callable[[], Sequence[jax.Array]]) -> Sequence[jax.Array]:
        """The last of the results is for the watchdog alone, and is not returned."""
        self._latest = name, (stopwatch := Stopwatch()), None
        try:
            *results, token = run()
        except BaseException:
            self._latest = None
            raise
        self._latest = name, stopwatch, token
        return results

    def _keep_watch(self) -> None:
        watch = self._world._watch
        while True:
            time.sleep(_WATCHDOG_PERIOD)
            if latest := self._latest:
                name, stopwatch, token = latest
                if stopwatch.read() > watch.timeout and (token is None or not token.is_ready()):  # type: ignore[attr-defined]
                    ending.abort(self._world._mpi, f"gave up: {str(watch.timed_out(name)).rstrip('.')}", 1)


@dataclasses.dataclass
class Lowered:
    """A function of flat arguments, for a mesh."""

    program: jax.stages.Lowered
    #: That of the function's results, which the program gives flat, and then a token.
    structure: Any
    #: None if it holds no collective.
    fingerprint: str | None
    executable: jax.stages.Compiled | None = None


def _is_divided(shape: tuple[int, ...]) -> bool:
    """The ranks' arrays lie end to end along their first axis. Scalars and empty arrays only pass for replicated."""
    return bool(shape) and 0 not in shape


def _whole(mesh: Mesh, shape: tuple[int, ...]) -> tuple[tuple[int, ...], NamedSharding]:
    """The shape and sharding of all ranks' arrays together."""
    if _is_divided(shape):
        return (mesh.size * shape[0], *shape[1:]), NamedSharding(mesh, PartitionSpec(AXIS))
    return shape, NamedSharding(mesh, PartitionSpec())


@contextlib.contextmanager
def _without_source_lines() -> Iterator[None]:
    """They are part of an executable, and ranks may come to the same call by different lines."""
    setting = "jax_traceback_in_locations_limit"
    before = jax.config.values[setting]
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def lower(function: Callable[..., Any], mesh: Mesh, arguments: Sequence[Any], options: dict[str, Any]) -> Lowered:
    """For one rank's arguments, of which only the shapes and dtypes count. ``options`` are those of ``jax.jit``."""
    leaves, given = jax.tree.flatten(tuple(arguments))
    wholes, found = [_whole(mesh, leaf.shape) for leaf in leaves], []

    def on_each(*leaves: jax.Array) -> list[dict[int, jax.Array]]:
        results, structure = jax.tree.flatten(function(*jax.tree.unflatten(given, leaves)))
        found.append(structure)
        numbered = list(enumerate(map(jnp.asarray, [*results, False])))
        return [{n: x for n, x in numbered if _is_divided(x.shape) == divided} for divided in (False, True)]

    def whole(*leaves: jax.Array) -> list[jax.Array]:
        ins, outs = tuple(sharding.spec for _, sharding in wholes), [PartitionSpec(), PartitionSpec(AXIS)]
        scalars, arrays = jax.shard_map(on_each, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)(*leaves)
        return [result for _, result in sorted((scalars | arrays).items())]

    whole.__name__ = getattr(function, "__name__", "collective")
    donated = [n for n, is_donated in enumerate(donations(arguments, options)) if is_donated]
    outlines = [
        jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)
        for leaf, (shape, sharding) in zip(leaves, wholes, strict=True)
    ]
    options = options | {"donate_argnums": donated, "keep_unused": True}
    with _without_source_lines():
        program = jax.jit(whole, **options).lower(*outlines)
    text = program.as_text(debug_info=True)
    fingerprint = hashlib.sha256(f"{options}{text}".encode()).hexdigest() if _COLLECTIVE.search(text) else None
    return Lowered(program, found[0], fingerprint)


def donations(arguments: Sequence[Any], options: dict[str, Any]) -> list[bool]:
    """Whether each leaf of the arguments is donated."""
    numbers = jax.tree.leaves(options.get("donate_argnums"))
    return [n in numbers for n, argument in enumerate(arguments) for _ in jax.tree.leaves(argument)]


class MeshProgram:
    """Like a function from ``jax.jit``: each rank passes its own arrays, and gets its own.

    Before each call the ranks compare their programs, and if those differ they call ``otherwise``. That makes the
    hosts wait for each other, but not for their devices. A function without collectives is this rank's own affair.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        *,
        name: str,
        world: World,
        mesh: Mesh,
        watchdog: Watchdog,
        otherwise: Callable[..., Any],
    ) -> None:
        self._function, self._options, self._name, self._otherwise = function, options, name, otherwise
        self._world, self._mesh, self._watchdog = world, mesh, watchdog
        self._alone = jax.jit(function, **options)
        self._whole = functools.cache(functools.partial(_whole, mesh))
        self._lowered: dict[Hashable, Lowered] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        leaves = list(map(self._on_device, leaves))
        signature = structure, jax.config.values["jax_enable_x64"], *[(leaf.shape, leaf.dtype) for leaf in leaves]
        arguments = jax.tree.unflatten(structure, leaves)
        lowered = self._lowered.get(signature) or self._lower(signature, arguments)
        if lowered.fingerprint is None:
            return self._alone(*arguments)
        own = [lowered.fingerprint, lowered.executable is None]
        fingerprints, are_new = zip(*self._world.gather(own, name=self._name), strict=True)
        if len(set(fingerprints)) > 1:
            return self._otherwise(self._alone, *arguments)
        if any(are_new):  # Between GPUs, the ranks must all be in an executable's first run together.
            lowered = self._lower(signature, arguments) if lowered.executable else lowered
            lowered.executable = lowered.program.compile()
        executable = lowered.executable
        assert executable
        results = self._watchdog.launch(self._name, lambda: executable(*map(self._joined, leaves)))
        return jax.tree.unflatten(lowered.structure, [result.addressable_data(0) for result in results])

    def _lower(self, signature: Hashable, arguments: Sequence[Any]) -> Lowered:
        self._lowered[signature] = lower(self._function, self._mesh, arguments, self._options)
        return self._lowered[signature]

    def _on_device(self, value: Any) -> jax.Array:
        is_here = isinstance(value, jax.Array) and value.device == self._world.device
        return value if is_here else jax.device_put(value, self._world.device)

    def _joined(self, own: jax.Array) -> jax.Array:
        """This relabels the buffer, and copies nothing."""
        return jax.make_array_from_single_device_arrays(*self._whole(own.shape), [own])
