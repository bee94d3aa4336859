"""Checks an installation. Each check runs in a process of its own, since what is broken may crash or hang."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from accel_opt.sync.launcher import needs_mpi, outside_the_job, which_mpirun

_PATIENCE = 120
_FOUND = "found: "


def check_graph_library() -> str:
    import jax

    from accel_opt.graph import T, compile_function, lib

    x = T.fvector("x")
    slope = compile_function([x], lib.grad((x**2).sum(), x))([1, 2])
    if slope.tolist() != [2, 4]:
        raise RuntimeError(f"the gradient of x² at [1, 2] came out as {slope}")
    found = f"{lib.__name__} {lib.__version__} compiles a gradient with JAX {jax.__version__}"
    if lib.__name__ == "aesara":
        found += ". Import accel_opt before aesara in your programs"
    return found


def check_devices() -> str:
    import jax

    from accel_opt.sync.placement import allowed_cores, visible_gpus

    devices, gpus = jax.local_devices(), visible_gpus()
    if gpus and devices[0].platform == "cpu":
        raise RuntimeError(f"the GPUs {', '.join(gpus)} are visible, but JAX has only the CPU")
    return f"{len(devices)} x {devices[0].device_kind}, and {len(allowed_cores())} cores"


def check_native_code() -> str:
    """Doing without it is no fault."""
    from accel_opt import _native
    from accel_opt.graph.kernels import convolution, small_product
    from accel_opt.sync.collectives import native

    compiler = _native.compiler()
    if small_product.is_built() and native.library(_native.load) and convolution.library("direct"):
        kernels = "oneDNN and ours" if convolution.library("onednn") else "ours, without oneDNN"
        return f"{compiler} builds the kernels for CPUs. Convolutions are by {kernels}"
    return f"none, as {compiler} cannot build it. Convolutions are XLA's, and CPUs are slower; CXX names the compiler"


def check_mpi() -> str:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"mpi4py {mpi4py.__version__} loads {vendor} {'.'.join(map(str, version))}"


def check_all_reduce() -> str:
    import numpy as np

    from accel_opt.sync import world
    from accel_opt.sync.allreduce import AllReduce

    job = world()
    if job.size < 2:
        raise RuntimeError("the launcher's processes each see a job of size 1")
    all_reduce, values = AllReduce(job, 1000, np.float32, "the doctor's all-reduce"), np.arange(1000, dtype=np.float32)
    if not np.array_equal(all_reduce(values + job.rank), job.size * values + sum(range(job.size))):
        raise RuntimeError(f"rank {job.rank} got a wrong sum")
    all_reduce.close()
    return f"{job.size} ranks sum a vector correctly"


def _apart(check: Callable[[], str], launcher: Sequence[str] = ()) -> tuple[bool, str]:
    code = f"import {__name__} as doctor; print({_FOUND!r} + doctor.{check.__name__}() + '\\n', end='')"
    with subprocess.Popen(
        [*launcher, sys.executable, "-P", "-c", code],
        env=outside_the_job(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            lines = process.communicate(timeout=_PATIENCE)[0].strip().splitlines()
        except subprocess.TimeoutExpired:
            return False, f"no answer in {_PATIENCE} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    found = [line.removeprefix(_FOUND) for line in lines if line.startswith(_FOUND)]
    if found and not process.returncode:
        return True, found[0]
    errors = [line for line in lines if "Error" in line and not line.startswith(" ")]
    return False, (errors or lines or [f"ended with status {process.returncode}"])[-1]


def examine(say: Callable[[str], None]) -> bool:
    """Print a line for each check. Under a launcher, the all-reduce is that of the job itself."""
    if needs_mpi():
        from accel_opt.sync import world

        found = check_all_reduce()
        if world().rank:
            return True

    def report(name: str, result: tuple[bool, str], fix: str) -> bool:
        passed, text = result
        say(f"{'ok' if passed else 'FAILED':7}{name}: {text}" + ("" if passed else f"\n       Fix: {fix}"))
        return passed

    library = "Reinstall accel-opt. Aesara needs Python 3.11 or 3.12 and the extra `aesara`; ACCEL_OPT_GRAPH chooses."
    cuda = "Install the extra `cuda`, and check the driver with nvidia-smi. JAX_PLATFORMS must not leave out cuda."
    mpi = "Load your cluster's MPI module, or install the extra `mpich`. One process trains without MPI."
    results = [
        report("graph library", _apart(check_graph_library), library),
        report("devices", _apart(check_devices), cuda),
    ]
    if all(results):
        results.append(report("native code", _apart(check_native_code), "Set CXX=false to do without it."))
    if needs_mpi():
        return report("all-reduce", (True, found), "") and all(results)
    mpirun = which_mpirun()
    results.append(report("MPI", _apart(check_mpi), mpi))
    results.append(report("launcher", (bool(mpirun), mpirun or "there is no mpirun on PATH"), mpi))
    if mpirun and results[-2]:
        pairing = "Use the mpirun that belongs to the MPI library above: put its folder first on PATH."
        results.append(report("all-reduce", _apart(check_all_reduce, [mpirun, "-n", "2"]), pairing))
    return all(results)
