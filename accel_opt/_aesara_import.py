"""What has to be in place before Aesara is imported."""

import configparser
import importlib.util
import logging
import os
import sys
from pathlib import Path


def skip_blas_probe() -> None:
    """Give Aesara empty BLAS flags, unless the user has chosen some.

    Aesara's probe for BLAS fails with current setuptools and on Python 3.12, and the import fails with
    it. Nothing compiled by accel-opt goes through Aesara's BLAS.
    """
    flags = os.environ.get("AESARA_FLAGS", "")
    if "blas__ldflags" not in flags and "blas.ldflags" not in flags and not _set_in_rc_file():
        os.environ["AESARA_FLAGS"] = f"{flags},blas__ldflags=".lstrip(",")
    # It would warn of the empty flags, in every process.
    logging.getLogger("aesara.tensor.blas").addFilter(lambda record: "NumPy C-API" not in record.getMessage())


def _set_in_rc_file() -> bool:
    names = os.environ.get("AESARARC", "~/.aesararc").split(os.pathsep)
    parser = configparser.RawConfigParser()
    try:
        parser.read(Path(name).expanduser() for name in names)
    except (configparser.Error, RuntimeError):
        return False  # Aesara reports a broken file itself, and PyTensor's users should not hear of it.
    return parser.has_option("blas", "ldflags")


class _NoMpiForAesara:
    """An import hook that tells one module of Aesara's that mpi4py is missing."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        importer = sys.modules.get("aesara.tensor.io")
        if name == "mpi4py.MPI" and importer and not hasattr(importer, "mpi_enabled"):
            raise ImportError("accel-opt keeps Aesara's import from starting MPI")


def keep_mpi_unstarted() -> None:
    """Aesara imports mpi4py.MPI for two ops of its own. That starts MPI, and fails where there is no MPI library."""
    if "aesara" not in sys.modules and importlib.util.find_spec("aesara"):
        sys.meta_path.insert(0, _NoMpiForAesara())
