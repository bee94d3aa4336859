"""Runs a traced function under ``jax.jit``, moving state in and out without copies."""

import copy
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu, locks, views
from accel_opt.graph.compiled import Variants
from accel_opt.graph.computation import Computation, Scope
from accel_opt.graph.lowering import Static
from accel_opt.graph.residency import Block, Container, locks_of, wide_types

logger = logging.getLogger("accel_opt")
_MANY_COMPILATIONS = 20


class Holder(Protocol):
    """Keeps a value between calls. What ``take`` returns is donated, and ``put`` gets its successor."""

    def peek(self) -> Any: ...
    def take(self) -> Any: ...
    def put(self, value: Any) -> None: ...


class Program:
    """A compiled ``body(scope, state, *arguments) -> (changes to the scope, new state, outputs)``.

    The scope holds the shared variables of ``computations``. ``state`` has the values of ``writes`` and
    then of ``reads``; the new state is for ``writes`` alone. With ``settle``, shared variables that are
    only read stay on the device too. With ``read_only``, none changes, and random streams do not advance.
    ``jit`` takes the place of ``jax.jit``, for a body that holds collectives. A call holds ``lock``, that of the
    scope's variables. Whoever owns ``writes`` and ``reads`` locks those.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., tuple[Scope, Sequence[Any], Any]],
        computations: Sequence[Computation] = (),
        *,
        writes: Sequence[Holder] = (),
        reads: Sequence[Holder] = (),
        settle: bool = False,
        read_only: bool = False,
        small_tensors: int = 0,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        self._name, self._body, self._settle, self._jit = name, body, settle, jit
        self._own_writes, self._own_reads = list(writes), list(reads)
        self._written = {container for c in computations for container in c.writes if not read_only}
        self._static = {container for c in computations for container in c.static}
        streams = {container for c in computations for container in c.streams}
        containers = dict.fromkeys(container for c in computations for container in (*c.reads, *c.writes))
        self._streams = [container for container in containers if container in streams]
        self._tensors = [container for container in containers if container not in streams]
        self._convolves, self._small_tensors = any(c.convolves for c in computations), small_tensors
        self.lock = locks.together(locks_of(containers))
        self._epoch, self._compilations = -1, 0
        self._places: list[Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        with self.lock:
            if self._epoch != Container.epoch:
                self._plan()
            call = ([holder.take() for holder in self._writes], [read() for read in self._reads], arguments)
            # Python runs signal handlers as soon as a C call returns. If Ctrl-C raised there, the donated
            # state would be gone and its successor dropped, so C code stores the result. Keeping it can be
            # interrupted too, and is then done again.
            results: list[Any] = []
            try:
                with wide_types():
                    results.extend(itertools.starmap(self._compiled.choose(call), [call]))
                self._keep(results)
            except BaseException:
                self._keep(results)
                raise
        return results[0][1]

    def _keep(self, results: list[Any]) -> None:
        for holder, value in zip(self._writes, results[0][0] if results else (), strict=False):
            holder.put(value)

    def _plan(self) -> None:
        """Decide which buffer each shared variable is passed in: its own, or its optimizer's block."""
        self._epoch = Container.epoch
        places = [container.block or container for container in self._tensors]
        if places == self._places:
            return
        self._places = places
        written = list(
            dict.fromkeys(container.block or container for container in self._tensors if container in self._written)
        )
        read = [place for place in dict.fromkeys(places) if place not in written]
        static = [container for container in self._tensors if container in self._static]
        self._writes = [*self._own_writes, *written]
        self._reads: list[Callable[[], Any]] = [holder.peek for holder in self._own_reads]
        self._reads += [p.settle if self._settle and isinstance(p, Container) else p.peek for p in read]
        self._reads.append(lambda: (self._keys(), [Static(int(container.value)) for container in static]))
        n_writes, n_reads = len(self._own_writes), len(self._own_reads)

        def traced(donated: list[Any], kept: list[Any], arguments: Sequence[Any]) -> Any:
            self._note_compilation()
            *kept, (keys, integers) = kept
            buffers = dict(zip([*written, *read], [*donated[n_writes:], *kept[n_reads:]], strict=True))
            scope = {container.number: _extract(container, buffers) for container in self._tensors}
            scope.update({container.number: keys[row] for row, container in enumerate(self._streams)})
            scope.update({container.number: value for container, value in zip(static, integers, strict=True)})
            changes, state, outputs = self._body(scope, [*donated[:n_writes], *kept[:n_reads]], *arguments)
            for container in self._tensors:
                if container.number in changes:
                    _insert(container, changes[container.number], buffers)
            return [*state, *(buffers[place] for place in written)], outputs

        traced.__name__ = self._name
        options = cpu.compiler_options(convolves=self._convolves, small_tensors=self._small_tensors)
        # Unused buffers are kept, since they can be reused.
        self._compiled = Variants(traced, self._jit, donate_argnums=0, keep_unused=True, compiler_options=options)

    def _note_compilation(self) -> None:
        self._compilations += 1
        logger.debug("Compiling %s", self._name)
        if self._compilations == _MANY_COMPILATIONS:
            logger.warning(
                "%s has now been compiled %d times: once for each set of array shapes, and for each value of an "
                "integer that decides a shape or a slice. Pad to one shape, or index with a vector.",
                self._name,
                self._compilations,
            )

    def _keys(self) -> np.ndarray | None:
        """A key from each stream's numpy generator, which stays on the host so that reseeding works."""
        if not self._streams:
            return None
        # A stream without an update repeats its draws, as it does in the library.
        generators = (c.value if c in self._written else copy.deepcopy(c.value) for c in self._streams)
        return np.frombuffer(b"".join(generator.bytes(8) for generator in generators), np.uint32).reshape(-1, 2)


def _extract(container: Container, buffers: dict[Container | Block, Any]) -> Any:
    return (
        views.part_of(buffers[container.block], container.span, container.shape)
        if container.block
        else buffers[container]
    )


def _insert(container: Container, value: Any, buffers: dict[Container | Block, Any]) -> None:
    if container.block is None:
        buffers[container] = jnp.copy(value)  # JAX may hand an unchanged argument back as the same buffer.
    elif value.shape == container.shape:
        buffers[container.block] = jax.lax.dynamic_update_slice(
            buffers[container.block], value.ravel(), [container.span.start]
        )
    else:
        raise ValueError(
            f"The parameter {container.name} has shape {container.shape}, but its update has {value.shape}."
        )
