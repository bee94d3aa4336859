"""Keeps other users from the files and sockets that MPI makes for the job."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from . import launcher


@contextlib.contextmanager
def private_files() -> Iterator[None]:
    """Whatever mode is asked for meanwhile, a new file is its owner's alone. It holds for all threads, so be brief."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def mpi_settings(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """For UCX and libfabric, which carry MPI's messages. What the user or the site has set stays."""
    # UCX opens its System V segments to the user's group, whatever the umask. Its POSIX ones do the same work.
    settings = {"UCX_TLS": "^sysv"}
    if launcher.on_one_node(environ) and "UCX_TLS" not in environ:
        settings["UCX_NET_DEVICES"] = "lo"
    if launcher.on_one_node(environ) and "FI_PROVIDER" not in environ:
        settings["FI_TCP_IFACE"] = "lo"
    return {name: value for name, value in settings.items() if name not in environ}


@contextlib.contextmanager
def private_mpi() -> Iterator[None]:
    """Around MPI's start. The settings are for this job, so a child process must not inherit them."""
    os.environ.update(settings := mpi_settings())
    try:
        with private_files():
            yield
    finally:
        for name in settings:
            del os.environ[name]
