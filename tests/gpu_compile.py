"""Compiles a step and whole rounds for H100s without one, checks the programs, and prints a table.

scripts/gpu-compile installs what it needs. One process plays each rank in turn, up to the call of its program.
Nothing runs on a GPU and no kernel is tuned, so this shows neither values nor speed.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin then loads without looking for a driver.

import jax
import numpy as np
from jax.experimental import topologies

import accel_opt as ao
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.placing import place
from accel_opt.experiment.sharing import SharedProgram
from accel_opt.graph import cpu
from accel_opt.rl.group import Group
from accel_opt.sync import World
from accel_opt.sync.collectives import Collectives
from accel_opt.sync.transports import programs, xla
from tests.optim.problems import Regression, batches

# NVIDIA's published figures for an H100 SXM. Without its links XLA would leave every sum to NCCL.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
    "device_interconnect_info": "{ active_links: 18 }",
}
#: Nodes, ranks on each, and GPUs of a rank.
TOPOLOGIES = {1: "1x1x1", 8: "1x8x1", 16: "2x8x1"}
COLLECTIVE = re.compile(r" (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
HOST = re.compile(r" (?:conditional|infeed|outfeed|send|recv)\(|callback|accel_opt_|S\(5\)")
NO_KERNEL = re.compile(
    r" (?:parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|partition-id|[\w-]+-done)\("
)


class Rank(World):
    """One of so many, whose peers always agree with it."""

    def __init__(self, rank, size):
        super().__init__()
        self.rank, self.size = rank, size

    def gather(self, value, *, name=""):
        return [value] * self.size

    def broadcast(self, array, *, name=""):
        return np.array(array)


class Reached(Exception):
    """Its argument is the lowered program."""


@dataclasses.dataclass(frozen=True)
class Work:
    #: Given the rank, it calls the program.
    call: object
    #: The collectives in one step or round, on several GPUs. None: it is for one GPU only.
    collectives: int | None


def step(world, **options):
    """Every rank has another number of rows."""
    strategy = ao.Sync(transport="xla", **options) if world.size > 1 else ao.Single()
    optimizer = Regression().optimizer(
        update_method="adam", grad_norm_clip=1, strategy=strategy, shared_variables="device"
    )
    return functools.partial(optimizer.optimize, batches(1, 8 + world.rank)[0]), 1


def rounds(name, *overrides):
    def prepare(world):
        counts = [
            "total_steps=1e9",
            f"env.count={1024 * world.size}",
            *(each.format(ranks=world.size) for each in overrides),
        ]
        config = load_config(name, [*counts, *["sync.transport=xla"] * (world.size > 1)])
        driver = place(config, config.sync_strategy(world.size), Group(world, world.rank), None, None).driver
        driver.begin()
        return functools.partial(driver.run, 0, 1), driver.rounds_per_call

    return prepare


def trials(name, *overrides):
    def prepare(world):
        config, shared = load_config(name, overrides), SharedProgram()
        lane = shared.place(config, ao.Single(), Group(world, 0), None, None, lambda _: None, several=True).driver
        lane.begin()
        lane.announce(0, 1)
        return functools.partial(next, shared.lockstep.turns([lane] * 2048)), lane.rounds_per_call

    return prepare


PPO = "agent.rollout_steps=32", "agent.epochs=4", "agent.minibatch_size={ranks}e4"
DQN = "agent.train_every={ranks}e4", "agent.updates=2", "agent.batch_size={ranks}e3", "agent.replay_size={ranks}e6"
SMALL_DQN = "network.hidden=[32]", "agent.train_every=8", "agent.updates=1", "agent.replay_size=10_000"
WORKS = {
    # The gradient with its weight, and the norm. Sharded: the weight, the gradient, a checksum, the norm, the vector.
    "step": Work(step, 2),
    "sharded step": Work(functools.partial(step, sharded=True), 5),
    # Beside its updates a round agrees that its data are finite, and PPO pools the advantages.
    "PPO round": Work(rounds("ppo_cartpole", *PPO), 16 * 2 + 2),
    "accumulating PPO round": Work(rounds("ppo_cartpole", *PPO, "sync.accumulate=2"), 16 * 2 + 2),
    # The gradient, the norm, the factors, their decomposition and the parameters. This config also pools its rewards.
    "ACKTR round": Work(rounds("acktr_cartpole"), 5 + 2),
    "DQN round": Work(rounds("dqn_cartpole", *DQN), 2 * 2 + 1),
    "prioritized DQN round": Work(rounds("dqn_cartpole", *DQN, "agent.prioritized=true"), 2 * 2 + 2),
    "round of 2,048 PPO trials": Work(trials("ppo_cartpole", "agent.epochs=4"), None),
    "round of 2,048 DQN trials": Work(trials("dqn_cartpole", *SMALL_DQN), None),
}


def lowered(work, gpus, rank):
    """The program that this rank would share with the others, and the number of steps or rounds in it."""
    world = Rank(rank, len(gpus))
    with mock.patch.object(xla, "Watchdog"):
        mesh = xla.DeviceMesh(world, gpus)

    def jit(_, function, *__, **options):
        def call(*arguments):
            if function.__name__ in ("step", "update", "trace_rounds"):
                arguments = jax.tree.map(jax.numpy.asarray, arguments)
                raise Reached(programs.lower(function, mesh.devices, arguments, options))
            return jax.jit(function, **options)(*arguments)

        return call

    with contextlib.ExitStack() as stack:
        for patch in [
            mock.patch("accel_opt.optim.optimizer.world", lambda: world),
            mock.patch("accel_opt.sync.collectives.devices.mesh_of", lambda _: mesh),
            mock.patch.object(xla.DeviceMesh, "jit", jit),
            mock.patch.object(Collectives, "jit", jit),
            mock.patch.object(cpu, "in_use", lambda: False),
        ]:
            stack.enter_context(patch)
        call, count = work.call(world)
        try:
            call()
        except Reached as reached:
            return reached.args[0], count
    sys.exit("The program was never called.")


def loops_and_instructions(hlo):
    """Each loop's turns, and each instruction with the times that a call runs it. None: only the device knows."""
    bodies = {m[1]: m[2] for m in re.finditer(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.S | re.M)}
    loops, instructions = [], []

    def walk(name, times):
        for line in bodies[name].splitlines():
            called = re.search(r"(?:body|calls)=%([\w.-]+)", line)
            if " while(" in line:
                turns = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                loops.append(turns and int(turns[1]))
                walk(called[1], (loops[-1] or 0) * times)
            elif called and (" async-start(" in line or COLLECTIVE.search(bodies[called[1]])):
                walk(called[1], times)
            else:
                instructions.append((line.partition(", metadata=")[0], times))

    walk(re.search(r"^ENTRY %(\S+)", hlo, re.M)[1], 1)
    return loops, instructions


def launches(thunks, loops):
    """What the host starts in a call. A CUDA graph counts once, and a loop of known length skips its condition."""
    turns, total, outer = iter(loops), 0, [(-1, 1)]
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", re.sub(r"condition:\n.*?body:", "", thunks, flags=re.S), re.M):
        while len(indent) <= outer[-1][0]:
            outer.pop()
        times = outer[-1][1]
        total += times * (kind not in ("While", "AsyncDone"))
        outer.append((len(indent), times * (next(turns) or 0) if kind == "While" else 0))
    return total


def examine(name, size):
    """The table's cells, and what is wrong."""
    described = " ".join(f"{key}: {value}" for key, value in H100.items())
    target = f'platform_name: "CUDA" device_description_str: "NVIDIA H100" gpu_device_info {{ {described} }}'
    gpus = topologies.get_topology_desc(platform="cuda", target_config=target, topology=TOPOLOGIES[size]).devices
    work, faults = WORKS[name], []
    program, count = lowered(work, gpus, 0)
    if size > 1 and lowered(work, gpus, size - 1)[0].fingerprint != program.fingerprint:
        faults.append("the ranks' programs differ")
    with tempfile.TemporaryDirectory() as dump:
        compiled = program.program.compile({"xla_dump_to": dump})
        # The file with the longer name has the CUDA graphs, and is written only if there are any.
        thunks = max(Path(dump).glob("*thunk_sequence*.txt"), key=lambda file: len(file.name)).read_text()
    loops, run = loops_and_instructions(compiled.as_text())
    if None in loops or any(HOST.search(line) for line, _ in run):
        faults.append("the host has to wait")
    kernels = sum(times for line, times in run if not NO_KERNEL.search(line))
    collectives = sum(times for line, times in run if COLLECTIVE.search(line)) / count
    if not 0 < collectives <= work.collectives if size > 1 else collectives:
        faults.append(f"it should have {work.collectives if size > 1 else 0} collectives at most")
    memory = compiled.memory_analysis()
    donated = [x for x in jax.tree.leaves(program.program.args_info) if x.donated]
    state = sum(np.prod(x.shape, dtype=int) * x.dtype.itemsize // (size if x.shape else 1) for x in donated)
    if memory.alias_size_in_bytes < state:
        faults.append("the state is not updated in place")
    if "DQN" in name and memory.temp_size_in_bytes > state / 2:
        faults.append("the replay is copied")
    counts = [f"{total / count:,.0f}" for total in (launches(thunks, loops), kernels)]
    return [*counts, f"{collectives:g}", *(f"{n / 1e6:.3g}" for n in (state, memory.temp_size_in_bytes))], faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, choices=list(TOPOLOGIES), default=list(TOPOLOGIES))
    parser.add_argument("--only", nargs="+", choices=list(WORKS), default=list(WORKS))
    options, failed = parser.parse_args(), False
    jax.devices()  # It registers the plugin.
    print(
        "| Program | GPUs | Launches | Kernels | Collectives | State (MB) | Scratch (MB) | Checks |\n"
        + "|---" * 8
        + "|"
    )
    for name in options.only:
        for size in (size for size in options.gpus if size == 1 or WORKS[name].collectives):
            cells, faults = examine(name, size)
            failed |= bool(faults)
            print(f"| {name} | {size} | {' | '.join(cells)} | {'; '.join(faults) or 'ok'} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
