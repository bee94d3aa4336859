"""The one setting that Aesara needs before it is imported."""

import configparser
import os
from pathlib import Path


def skip_blas_probe() -> None:
    """Give Aesara empty BLAS flags, unless the user has chosen some.

    Aesara's probe for BLAS fails with current setuptools and on Python 3.12, and the import fails with
    it. Nothing compiled by accel-opt goes through Aesara's BLAS.
    """
    flags = os.environ.get("AESARA_FLAGS", "")
    if "blas__ldflags" not in flags and "blas.ldflags" not in flags and not _set_in_rc_file():
        os.environ["AESARA_FLAGS"] = f"{flags},blas__ldflags=".lstrip(",")


def _set_in_rc_file() -> bool:
    names = os.environ.get("AESARARC", "~/.aesararc").split(os.pathsep)
    parser = configparser.RawConfigParser()
    try:
        parser.read(Path(name).expanduser() for name in names)
    except (configparser.Error, RuntimeError):
        return False  # Aesara reports a broken file itself, and PyTensor users should not hear of it.
    return parser.has_option("blas", "ldflags")
