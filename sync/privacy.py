"""Keeps other users from the files that a library makes for the job."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def private_files() -> Iterator[None]:
    """Whatever mode is asked for meanwhile, a new file is its owner's alone. It holds for all threads, so be brief."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)
