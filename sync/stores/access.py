"""Who can reach a server: addresses, and CURVE keys."""

import dataclasses
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Self

import zmq
import zmq.auth

from . import owner

_FILES = ("server.key", "server.key_secret", "client.key", "client.key_secret")


def endpoint(address: str, *, to_bind: bool = False) -> str:
    """``address`` as ZeroMQ takes it. Only a server may leave the host or the port open."""
    if isinstance(address, str):
        if re.fullmatch(r"ipc://.+", address):
            return address
        if match := re.fullmatch(r"(?:tcp://)?(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\*|\d{1,5})", address):
            host, port = match[1], 0 if match[2] == "*" else int(match[2])
            if port < 2**16 and (to_bind or (port and host != "*")):
                return f"tcp://{'127.0.0.1' if host == 'localhost' else host}:{port or '*'}"
    raise ValueError(f"A server's address must be like tcp://127.0.0.1:5555 or ipc:///path/to/socket, not {address!r}.")


def is_local(address: str) -> bool:
    """Whether only this machine can reach an endpoint. A name may stand for anything, so it does not count."""
    try:
        return (
            address.startswith("ipc://") or ipaddress.ip_address(address[6:].rpartition(":")[0].strip("[]")).is_loopback
        )
    except ValueError:
        return False


def require_vacant(address: str) -> None:
    """ZeroMQ deletes whatever is at an IPC path before it binds. Only a dead server's socket may go that way."""
    if not address.startswith("ipc://") or not (path := Path(address[6:])).exists():
        return
    if not path.is_socket():
        raise FileExistsError(f"Listening on {address} would delete the file {path}. Choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # A listener whose backlog is full would keep it waiting.
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return
        except (BlockingIOError, PermissionError):
            pass
    raise OSError(f"The server cannot listen on {address}: it is in use. Stop that server, or choose another path.")


@dataclasses.dataclass(frozen=True)
class ServerKeys:
    """The server's secret key, and the public keys of the clients that it admits. All are Z85 text."""

    secret: bytes = dataclasses.field(repr=False)
    clients: frozenset[bytes]

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        secret = _load(Path(folder, "server.key_secret"))
        paths = [path for path in Path(folder).glob("*.key") if path.name != "server.key"]
        if not paths:
            raise ValueError(f"{folder} has no client's public key, so nobody could connect. Put client.key there.")
        return cls(secret, frozenset(map(_load, paths)))

    @classmethod
    def of_owner(cls) -> Self:
        """They admit this user's processes."""
        return cls(owner.secret_key("server"), frozenset([zmq.curve_public(owner.secret_key("client"))]))


@dataclasses.dataclass(frozen=True)
class ClientKeys:
    """A client's secret key, and the server's public one."""

    secret: bytes = dataclasses.field(repr=False)
    server: bytes

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        return cls(_load(Path(folder, "client.key_secret")), _load(Path(folder, "server.key")))

    @classmethod
    def of_owner(cls) -> Self:
        """For a server of this user's."""
        return cls(owner.secret_key("client"), zmq.curve_public(owner.secret_key("server")))


def _load(path: Path) -> bytes:
    """The secret key in a .key_secret file, or the public one in a .key file."""
    if not path.is_file():
        raise FileNotFoundError(
            f"The key {path} is missing. Copy it from the server's keys folder, which accel_opt.create_keys makes."
        )
    try:
        key = zmq.auth.load_certificate(path)[path.suffix == ".key_secret"]
    except ValueError:
        key = None
    if key is None or not re.fullmatch(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}", key):
        raise ValueError(f"{path} holds no valid CURVE key. Copy it again, or make a new folder of keys.")
    return key


def create_keys(folder: str | os.PathLike[str]) -> Path:
    """Make a folder with a server's and a client's CURVE certificates, which only their owner can read.

    A worker needs ``server.key`` and ``client.key_secret``. The server needs ``server.key_secret``, and
    admits the holder of each other ``*.key`` in its folder.
    """
    folder = Path(folder)
    if taken := [name for name in _FILES if (folder / name).exists()]:
        raise FileExistsError(f"{folder} already has {taken[0]}. Use those keys, or choose another folder.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in _FILES:  # Private before a secret is in them.
        (folder / name).touch(mode=0o600, exist_ok=False)
    for name in ("server", "client"):
        zmq.auth.create_certificates(folder, name)
    return folder
