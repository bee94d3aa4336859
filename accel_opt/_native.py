"""Builds our C++ files on first use, for this processor and the installed XLA. Everything also runs without them."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import jax

from accel_opt._atomic import flush_to_disk
from accel_opt._cache import private_folder

_HEADER = Path(__file__).with_suffix(".h")
_OPTIONS = ("-O2", "-ftree-vectorize", "-march=native", "-std=c++17", "-shared", "-fPIC")
_SECONDS = 60


def compiler() -> str:
    return os.environ.get("CXX") or "c++"


@functools.cache
def load(source: Path, handler: str, *options: str) -> ctypes.CDLL | None:
    """Also makes its ``handler`` the target ``accel_opt_<handler>`` for foreign calls. None without a compiler."""
    includes = [f"-I{folder}" for folder in (_HEADER.parent, jax.ffi.include_dir())]
    texts = [file.read_text() for file in (source, _HEADER, *sorted(source.parent.glob("*.h")))]
    recipe = repr([compiler(), _OPTIONS, options, jax.__version__, texts])
    name, kept = f"{handler}-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so", private_folder("native")
    try:
        if kept and (kept / name).exists():
            library = ctypes.CDLL(str(kept / name))
        else:
            with tempfile.TemporaryDirectory(dir=kept) as folder:
                built = Path(folder, name)
                command = [*shlex.split(compiler()), *_OPTIONS, *includes, str(source), *options, "-o", str(built)]
                subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
                library = ctypes.CDLL(str(built))
                if kept:
                    flush_to_disk(built)
                    built.replace(kept / name)
    except (OSError, subprocess.SubprocessError):
        return None
    jax.ffi.register_ffi_target(f"accel_opt_{handler}", jax.ffi.pycapsule(library[handler]), platform="cpu")
    return library
