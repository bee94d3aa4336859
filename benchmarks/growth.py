"""How compiling, loading and resuming grow: each at a usual size, and at ten times it.

Every figure comes from a process of its own. Memory is how far its peak rose during the operation, above all that it
held before: for a state dict, that includes the dict.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import accel_opt as ao
from accel_opt.experiment.checkpoints import FORMAT, Checkpoint, Checkpoints
from accel_opt.graph import T, lib
from accel_opt.rl.group import Group
from accel_opt.rl.replay.arrays import ArrayStore
from accel_opt.rl.replay.frames import FrameStore
from accel_opt.rl.replay.store import Transitions
from accel_opt.rl.state import inside, nested


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    #: Those of what was loaded.
    data_megabytes: float


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measured(operation: Callable[[], object], data_bytes: int = 0) -> Cost:
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    held, began, used = _megabytes("VmRSS"), time.perf_counter(), time.process_time()
    jax.block_until_ready(operation())
    return Cost(time.perf_counter() - began, time.process_time() - used, _megabytes("VmHWM") - held, data_bytes / 1e6)


def _compile(tensors: int, *, deep: bool) -> Cost:
    def first_step(count: int) -> None:
        x = hidden = T.fmatrix()
        shapes = [(4, 4), (4,)] * (count // 2) if deep else [(4,)] * count
        params = [lib.shared(np.full(shape, 0.1, np.float32)) for shape in shapes]
        for weights, bias in zip(params[::2], params[1::2], strict=True) if deep else ():
            hidden = T.tanh(T.dot(hidden, weights) + bias)
        loss = hidden.sum() if deep else T.add(*[T.dot(x, weights).sum() for weights in params])
        optimizer = ao.A2cOptimizer(0.1, update_method="adam")
        optimizer.initialize([x], loss, None, params)
        optimizer.optimize([np.ones((16, 4))])

    first_step(2)  # Imports, and starts XLA.
    return measured(lambda: first_step(tensors))


def compile_side_by_side(tensors: int) -> Cost:
    return _compile(tensors, deep=False)


def compile_in_a_chain(tensors: int) -> Cost:
    return _compile(tensors, deep=True)


def _load(parameters: int, mode: str) -> Cost:
    params, x = [lib.shared(np.ones(parameters // 4, np.float32)) for _ in range(4)], T.fscalar()
    optimizer = ao.A2cOptimizer(0.1, update_method="adam", shared_variables=mode)
    optimizer.initialize([x], x * T.add(*[param.sum() for param in params]), None, params)
    optimizer.optimize([1])
    state = optimizer.state_dict()
    return measured(lambda: optimizer.load_state_dict(state), sum(value.nbytes for value in state.values()))


def load_in_host_mode(parameters: int) -> Cost:
    return _load(parameters, "host")


def load_in_device_mode(parameters: int) -> Cost:
    return _load(parameters, "device")


def _resume(make: Callable[[], ArrayStore | FrameStore], steps: int, observation: np.ndarray) -> Cost:
    """With one environment, whose part of the checkpoint is thus the whole replay."""
    store, seen, zeros = make(), np.broadcast_to(observation, (steps, 1, *observation.shape)), np.zeros((steps, 1), int)
    full = store.add(store.init(), Transitions(seen, zeros, zeros, zeros > 0, zeros > 0, seen))  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        parts = (("env_0", nested("replay", env)) for env in store.env_states(full))  # type: ignore[arg-type]
        checkpoints.save(0, parts, {}, Group(None), keep=1)
        checkpoint, empty = Checkpoint(checkpoints.paths()[0], {"format": FORMAT}), make()
        return measured(lambda: empty.restored([inside("replay", checkpoint.read("env_0"))]), store.bytes_needed())


def resume_arrays(transitions: int) -> Cost:
    return _resume(
        lambda: ArrayStore(capacity=transitions, observation_shape=(128,), alpha=0.6), transitions, np.ones(128, "f4")
    )


def resume_frames(frames: int) -> Cost:
    return _resume(
        lambda: FrameStore(capacity=frames, observation_shape=(84, 84), dtype=np.uint8), frames, np.ones((84, 84), "u1")
    )


#: With the usual size: tensors, parameters, transitions or frames.
CASES = {
    compile_side_by_side: 100,
    compile_in_a_chain: 100,
    load_in_host_mode: 5_000_000,
    load_in_device_mode: 5_000_000,
    resume_arrays: 100_000,
    resume_frames: 10_000,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="only the rows whose names begin so")
    prefix = parser.parse_args().prefix
    print("| Operation | Size | Seconds | CPU seconds | Peak, MB | Data, MB |\n|---|---|---|---|---|---|")
    for case, usual in CASES.items():
        for size in (usual, 10 * usual) if case.__name__.startswith(prefix) else ():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, cpu_seconds, peak, data = pool.submit(case, size).result()
            figures = f"{size:,} | {seconds:.2f} | {cpu_seconds:.2f} | {peak:,.0f} | {f'{data:,.0f}' if data else ''}"
            print(f"| {case.__name__} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
