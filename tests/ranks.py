"""Starts real ranks with mpirun, under a time-out."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from accel_opt.sync.launcher import outside_the_job, which_mpirun

ROOT = Path(__file__).parent.parent
MPIRUN = which_mpirun()

# Open MPI has to be told to start more ranks than there are cores, to leave them unpinned, and to obey root.
if "OMPI_COMM_WORLD_SIZE" not in os.environ:
    os.environ.update(
        OMPI_MCA_rmaps_base_oversubscribe="1",
        OMPI_MCA_hwloc_base_binding_policy="none",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )


@contextlib.contextmanager
def two_nodes(world):
    """Within this, the even ranks take themselves for one node and the odd ones for another."""
    real = world._node
    world._divide(world._comm.Split(world.rank % 2, world.rank))
    try:
        yield
    finally:
        world._divide(real)


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return outside_the_job() | {"PYTHONPATH": path} | {name: str(value) for name, value in variables.items()}


@contextlib.contextmanager
def started(ranks, *arguments, cwd=None, **variables):
    """Python with ``arguments``, under mpirun unless ``ranks`` is None. Whatever is left of it gets killed."""
    launcher = [] if ranks is None else [MPIRUN, "-n", str(ranks)]
    with subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(ranks, *arguments, timeout=200, **options):
    """The exit status and the output."""
    with started(ranks, *arguments, **options) as process:
        output, _ = process.communicate(timeout=timeout)
    return process.returncode, output


def run_code(ranks, code, **options):
    return run(ranks, "-c", textwrap.dedent(code), **options)


def results(ranks, module, **options):
    """Run every ``case_*`` function of a module in one job: {case: [each rank's result]}."""
    status, output = run(ranks, "-c", f"import {module} as m, tests.ranks as r; r.report(m)", **options)
    assert status == 0, output
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"')))


def report(module):
    from accel_opt.sync import world

    cases = {name[5:]: case for name, case in vars(module).items() if name.startswith("case_")}
    gathered = {name: world().gather(case(world()), name=name) for name, case in cases.items()}
    if world().rank == 0:
        print(json.dumps(gathered))


def message_of(call, *arguments):
    """What ``call`` raises, as text."""
    try:
        call(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing raised"
