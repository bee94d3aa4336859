"""What the environment says of the launcher that started this process."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

# mpirun's own variables come first: it may have used srun to reach its nodes. SLURM_NTASKS is not here,
# since it describes the allocation and is set for a lone process inside one too.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "MV2_", "HYDRA_", "MPI_LOCAL", "SLURM_STEP_", "TORCHELASTIC_")


def announced_size(environ: Mapping[str, str] = os.environ) -> tuple[str, int] | None:
    """The variable that tells how many copies were started, and its value."""
    names = (*_SIZE_VARIABLES, "WORLD_SIZE") if "TORCHELASTIC_RUN_ID" in environ else _SIZE_VARIABLES
    return next(((name, int(environ[name])) for name in names if environ.get(name, "").isdigit()), None)


def needs_mpi(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether this process may be one of several. A lone one runs with no MPI library at all."""
    announced = announced_size(environ)
    return announced[1] > 1 if announced else "PMIX_RANK" in environ or "PMI_RANK" in environ


def on_one_node(environ: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher says that all copies are on this node."""
    announced = announced_size(environ)
    local = environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or environ.get("MPI_LOCALNRANKS")
    if announced and local:
        return local == str(announced[1])
    return bool(announced) and "OMPI_COMM_WORLD_SIZE" not in environ and environ.get("SLURM_STEP_NUM_NODES") == "1"


def outside_the_job(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment for a child process that must not take itself for a rank."""
    # Open MPI also takes the user's settings from such variables. Within a job they are mixed with its own.
    kept = () if "OMPI_COMM_WORLD_SIZE" in environ else ("OMPI_MCA_", "OMPI_ALLOW_")
    return {name: value for name, value in environ.items() if name.startswith(kept) or not name.startswith(_PREFIXES)}


def which_mpirun() -> str | None:
    """The one beside this Python comes first: it belongs to the MPI library that mpi4py will load."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return shutil.which("mpirun", path=path)
